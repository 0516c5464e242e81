"""The proxy's settings, for a command that reaches the backend without starting a proxy."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

from mitmproxy import ctx, optmanager
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.options import Options

from mitmcodex.mitm import options
from mitmcodex.mitm.options import Settings


def read_settings(specs: Sequence[str]) -> Settings:
    """From mitmproxy's config.yaml, and then from `specs`, as for `--set`. Raises `ValueError`."""
    ctx.options = given = Options()
    options.declare(Loader(SimpleNamespace(options=given)))
    try:
        given.set(*specs)  # one of them may be confdir
        optmanager.load_paths(given, *(Path(given.confdir, name) for name in ("config.yaml", "config.yml")))
        given.set(*specs)
        return Settings.read()
    except OptionsError as error:
        raise ValueError(str(error)) from None
