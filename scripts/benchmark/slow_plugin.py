"""A plugin that takes a second over a turn whose first message asks it to."""

import time

from mitmcodex.plugins import Plugin, Turn


class Slow(Plugin):
    def on_request(self, turn: Turn) -> None:
        asked, until = turn.items[0].text, time.monotonic() + 1
        if asked == "sleeps":
            time.sleep(1)
        while asked == "computes" and time.monotonic() < until:
            pass
