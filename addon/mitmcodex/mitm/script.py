"""What the scripts for `-s` load: the addons, if this mitmproxy has the private parts that they use."""

import logging
from typing import Any

from mitmproxy import version

from mitmcodex.mitm.internals import check, process

addons: list[Any] = []
if missing := check.missing():
    logging.error(f"mitmcodex: mitmproxy {version.VERSION} lacks {', '.join(missing)}. Install 'mitmproxy>=12.3,<13'.")
else:
    process.before_imports()
    from mitmcodex.mitm.addon import make_addons

    addons = make_addons()
