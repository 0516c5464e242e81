"""What a secret looks like, and the fakes that take its place."""
