"""The background thread that talks to the daemon. It never imports torch, and never touches the optimizer."""
