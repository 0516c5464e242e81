"""The script for `mitmdump -s`."""

import logging

try:
    from mitmcodex.mitm.script import addons as addons
except ModuleNotFoundError as missing:
    logging.error(f"mitmcodex: this mitmproxy's Python lacks {missing.name}. Use `scripts/run serve`.")
