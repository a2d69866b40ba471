"""The explorer: its state, widgets and figures."""
