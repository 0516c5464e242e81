"""Every use of mitmproxy's private parts. check.py lists them, and is run before any is imported."""
