"""An addon that profiles mitmproxy's event loop, from when it is up until it ends."""

import cProfile

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader

_profile = cProfile.Profile()


def load(loader: Loader) -> None:
    loader.add_option("bench_profile", str, "", "Where to write the profile.")


def running() -> None:
    _profile.enable()


def done() -> None:
    _profile.dump_stats(ctx.options.bench_profile)
