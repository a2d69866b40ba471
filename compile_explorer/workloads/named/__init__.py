"""Models and pipelines that are given by name or folder."""
