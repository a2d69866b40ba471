"""Running a plan for a CUDA device that need not be there."""
