"""`codex_replay`: answer a live client from a capture."""
