"""Runs in the worker process, or on a thread of the kernel under `in_process=True`. It starts no session."""
