"""Noticing writes to weights, and graphs that run on a copy of them."""
