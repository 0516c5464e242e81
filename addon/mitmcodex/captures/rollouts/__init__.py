"""Codex's own record of its threads, read as turns. Nothing here writes."""
