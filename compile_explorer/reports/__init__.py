"""Results as plots and HTML. It needs matplotlib, and no widget."""
