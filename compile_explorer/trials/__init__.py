"""Measuring plans: workloads, the worker process, paired timings and their verdicts."""
