"""What only saves time. `support` loads each late, and does without it where it cannot work."""
