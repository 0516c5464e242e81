"""The script for `-s` in an installed copy."""

import logging

try:
    from mitmcodex.mitm.script import addons as addons
except ModuleNotFoundError as error:
    logging.getLogger(__name__).error(
        f"mitmcodex: this mitmproxy cannot import {error.name}. Use `mitmcodex serve`, or the mitmdump "
        "from the environment that mitmcodex is installed in."
    )
