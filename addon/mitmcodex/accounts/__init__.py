"""The user's accounts: their store, tokens and quota, and which one pays for a request."""
