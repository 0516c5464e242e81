"""An addon that profiles mitmproxy's event loop, from when it is up until it ends.

It then takes its script and its option away, since mitmcodex does more for each turn while either is there.
"""

import asyncio
import atexit
import cProfile

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader


def load(loader: Loader) -> None:
    loader.add_option("bench_profile", str, "", "Where to write the profile.")


def running() -> None:
    profile = cProfile.Profile()
    atexit.register(profile.dump_stats, ctx.options.bench_profile)
    others = [script for script in ctx.options.scripts if script != __file__]
    asyncio.get_running_loop().call_soon(lambda: ctx.options.update(scripts=others, bench_profile=""))
    profile.enable()
