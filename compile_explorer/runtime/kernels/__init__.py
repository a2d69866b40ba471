"""From a line of source, through a graph's nodes, to the kernels that a backend made of them."""
