"""How a plan holds on to a module, and what can happen to that module afterwards."""
