"""Turns as text to read: pages, tables, and the one diff."""
