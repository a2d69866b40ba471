"""Runs in the kernel: the public calls that measure. Each sends jobs to a session, and returns a result."""
