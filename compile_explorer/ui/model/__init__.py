"""What an explorer or a monitor shows, as frozen data and pure functions."""
