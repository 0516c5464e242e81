"""The `mitmcodex` command."""
