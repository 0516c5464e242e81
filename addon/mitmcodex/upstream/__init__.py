"""The ways to the backend: HTTPS, and the relay."""
