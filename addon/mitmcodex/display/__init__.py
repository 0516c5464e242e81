"""Turns as text to read: pages, tables, and diffs."""
