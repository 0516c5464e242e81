"""The only code that imports mitmproxy."""

import sys

# httpx imports its command line, and with it rich and pygments, unless that fails. That is 3 MB for nothing.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
