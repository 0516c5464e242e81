"""Serve Codex's requests: admit them, and run each as a turn with a flow of its own."""
