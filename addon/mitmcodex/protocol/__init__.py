"""What Codex and its backend send each other. No I/O."""
