"""The `compile-explorer` command."""
