"""What goes inside a trainer."""
