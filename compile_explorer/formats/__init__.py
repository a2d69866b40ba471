"""The one way from a file to checked data: `parsing` gives plain data, and pydantic models check it."""
