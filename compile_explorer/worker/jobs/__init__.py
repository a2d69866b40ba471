"""One file for each kind of job. The kernel builds a job, and its `run` is called in the worker."""
