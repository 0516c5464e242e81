"""The commands that look at the turns of a capture."""
