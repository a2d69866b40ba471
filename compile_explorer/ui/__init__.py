"""The explorer and the monitor: their state, widgets and figures."""
