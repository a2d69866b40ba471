"""What `ce.check` and `ce.blame` find."""
