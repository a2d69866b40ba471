"""Following the user's own loop: its steps, what compiles in them, and changes of plan between them."""
