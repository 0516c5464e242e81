"""Find and start Codex and mitmproxy."""
