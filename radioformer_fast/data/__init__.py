"""Units, input validation and file formats."""
