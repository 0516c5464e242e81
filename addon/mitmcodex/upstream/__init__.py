"""The ways to get a response."""
