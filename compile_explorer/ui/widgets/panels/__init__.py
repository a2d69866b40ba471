"""The parts of the widget. Each builds its widgets once, and draws a `State` into them."""
