"""Planted faults, and whether the comparison with eager catches them."""
