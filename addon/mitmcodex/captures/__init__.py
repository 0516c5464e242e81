"""Captured turns as plain records, and what can be learned from them."""
