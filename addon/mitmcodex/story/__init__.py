"""What Codex did in a capture: its actions prompt by prompt, the files that they changed, and those that failed."""
