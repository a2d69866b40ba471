"""What the jobs of `ce.check` and `ce.blame` are built from."""
