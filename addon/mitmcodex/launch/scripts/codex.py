"""The script for `-s` in an installed copy."""

import logging

try:
    from mitmcodex.mitm.script import addons as addons
except ModuleNotFoundError as error:
    package = str(error.name).partition(".")[0]
    logging.getLogger(__name__).error(
        f"mitmcodex: this mitmproxy cannot import {package}. Use `mitmcodex serve`, or the mitmdump "
        "from the environment that mitmcodex is installed in."
    )
