"""Other systems' compile configurations, read into plans."""

from compile_explorer.recipes.loading import SYSTEMS, load, loads

__all__ = ["SYSTEMS", "load", "loads"]
