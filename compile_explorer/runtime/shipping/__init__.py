"""`applied.save_compiled`, and `ce.apply(..., compiled=)`."""
