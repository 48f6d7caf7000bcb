"""What `lrctl` does on this host without a daemon: checks, the systemd unit and the demo's sandbox."""
