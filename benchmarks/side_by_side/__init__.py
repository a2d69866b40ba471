"""`make bench`: every way to compile a model, each in its own process, on the same models."""
