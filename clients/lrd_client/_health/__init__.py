"""What `hook.record` does with a value, on the training thread. It never touches the optimizer."""
