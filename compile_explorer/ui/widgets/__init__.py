"""The widgets that the explorer and the monitor share. They draw a state, and turn clicks into actions."""
