"""How `ce.tune` chooses what to try next."""
