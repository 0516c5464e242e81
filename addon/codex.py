"""The script for `mitmdump -s`."""

import logging

try:
    from mitmcodex.mitm.script import addons as addons
except ModuleNotFoundError as missing:
    package = str(missing.name).partition(".")[0]
    logging.error(f"mitmcodex: this mitmproxy's Python lacks {package}. Use `scripts/run serve`.")
