"""What is measured: a model, its inputs and one step. The kernel describes it, and the worker loads it."""
