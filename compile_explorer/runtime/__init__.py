"""Running a plan: attaching compiled regions to a model, and reporting what they did."""
