"""Tracing a model into one graph at the price of one block, and cutting that graph at the blocks."""
