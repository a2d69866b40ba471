"""Running a model as one graph, in which its repeated blocks are calls to code that is compiled once."""
