"""`check-proxy`: play Codex through another proxy, and judge what the fake backend got and what came back."""
