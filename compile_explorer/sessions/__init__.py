"""Runs in the kernel: starting and ending workers, here or through Ray, and sending them jobs."""
