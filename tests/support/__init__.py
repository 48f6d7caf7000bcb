"""What the tests share: the real daemon, and trainers whose rates show in their weights."""
