"""Every use of private torch API, and every difference between torch versions."""
