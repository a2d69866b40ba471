"""What an explorer knows, as frozen data and pure functions."""
