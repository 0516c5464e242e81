"""The accounts of the user: their store, their tokens, and which one serves a request."""
