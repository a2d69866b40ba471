"""Watching a program that is not ours."""
