"""What the kernel and the worker agree on: jobs, and how workloads, settings and errors travel."""
