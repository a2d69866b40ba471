"""Draws an explorer's state, and turns clicks into calls of its controls."""
