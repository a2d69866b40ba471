"""What trials find, as frozen data, text and files. It is made in the worker and read in the kernel."""
