"""Find where a history went wrong, live or in a capture."""
