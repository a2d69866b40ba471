"""What a model is made of: its module tree, repeat groups and selectors. Nothing here runs a model."""
