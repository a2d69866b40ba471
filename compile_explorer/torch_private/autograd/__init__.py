"""Making the backward of a compiled graph, which is one node for autograd, do what eager's many nodes do."""
