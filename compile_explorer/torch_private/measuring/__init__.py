"""What only trials need."""
