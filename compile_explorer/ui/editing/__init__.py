"""The only code that changes an explorer's state. It holds no widget."""
