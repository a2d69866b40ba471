"""What the explorer and the monitor share behind their widgets: the store, and the actions on its plan and tree."""
