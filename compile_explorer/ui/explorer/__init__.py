"""`ce.explore`: a plan of its own, and trials of it in a worker."""
