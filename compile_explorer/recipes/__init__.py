"""Compile configurations of other systems, read into plans."""
