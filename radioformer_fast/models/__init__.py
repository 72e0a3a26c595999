"""Network definitions and their weights."""
