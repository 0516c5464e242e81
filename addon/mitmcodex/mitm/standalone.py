"""The proxy's settings, for a command that reaches the backend without starting a proxy."""

from collections.abc import Sequence
from types import SimpleNamespace

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.options import Options

from mitmcodex.launch import set_options
from mitmcodex.mitm import options
from mitmcodex.mitm.internals import config
from mitmcodex.mitm.options import Settings


def read_settings(specs: Sequence[str]) -> Settings:
    """Read the `--set` values in `specs`, and the rest from mitmproxy's config.yaml. Raises `OptionsError`."""
    ctx.options = Options()
    options.declare(Loader(SimpleNamespace(options=ctx.options)))
    ctx.options.set(*specs, defer=True)
    config.load(ctx.options, typed := set_options.by_name(specs))
    for message in config.unknown_names(ctx.options):
        raise OptionsError(message)
    if unknown := [name for name in typed if name not in ctx.options]:
        raise OptionsError(f"Unknown option(s): {', '.join(unknown)}")
    return Settings.read()
