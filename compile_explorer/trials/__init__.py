"""Measuring plans against eager."""
