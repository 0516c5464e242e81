"""A mitmproxy addon for OpenAI's Codex.

The public Python API is `mitmcodex.plugins` and `mitmcodex.testing`. Everything else is private.
"""
