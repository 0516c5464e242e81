"""What the service takes along from the shell that runs `mitmcodex on`: some variables, and the meaning of paths."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from mitmcodex.service import ServiceError

_NETWORK = re.compile(r"(HTTPS?|ALL|NO)_PROXY|CODEX_CA_CERTIFICATE|SSL_CERT_(FILE|DIR)", re.IGNORECASE)
_CARRIED = re.compile(rf"{_NETWORK.pattern}|OTEL_.*|PYTHONPATH|TZ", re.IGNORECASE)
_PATH_VARIABLES = re.compile(r"CODEX_CA_CERTIFICATE|SSL_CERT_(FILE|DIR)|PYTHONPATH|OTEL_.*_(CERTIFICATE|CLIENT_KEY)")
_NAMED_IN_CONFIG = re.compile(r"""_env["']?\s*=\s*["'](\w+)["']""")
_APPENDED = ("codex_record", "save_stream_file")
_PATH_OPTIONS = (
    *_APPENDED,
    *("codex_plugin_config", "codex_replay", "codex_upstream_ca", "confdir", "scripts", "hardump", "client_certs"),
    *("ssl_verify_upstream_trusted_ca", "ssl_verify_upstream_trusted_confdir"),
)
_OWN_OPTIONS = ("mode", "listen_host", "rfile", "server")


def is_carried(name: str) -> bool:
    """Whether a variable is always taken along. The service manager's value of such a one does not count."""
    return bool(_CARRIED.fullmatch(name))


def is_of_network(name: str) -> bool:
    return bool(_NETWORK.fullmatch(name))


def carried(named: Iterable[str], plugin_config: str | None) -> dict[str, str]:
    """Return the variables for the proxy. Any other is left out, since a shell holds secrets that it has no use for."""
    if missing := [name.partition("=")[0] for name in named if name not in os.environ]:
        raise ServiceError(f"--env takes the name of a variable that is set, and {missing[0]} is not one.")
    wanted = {"PATH", *named}
    with contextlib.suppress(OSError):  # the proxy will say what is wrong with the file
        if plugin_config:
            wanted.update(_NAMED_IN_CONFIG.findall(Path(plugin_config).read_text(encoding="utf-8", errors="replace")))
    found = {name: value for name, value in os.environ.items() if name in wanted or is_carried(name)}
    for name in filter(_PATH_VARIABLES.fullmatch, found):
        found[name] = os.pathsep.join(map(_absolute, found[name].split(os.pathsep)))
    return found


def lasting(specs: Sequence[str]) -> list[str]:
    """Return `--set` values that mean the same in any folder, and lose nothing when the proxy starts again."""
    return [_lasting(*spec.partition("=")) for spec in specs]


def _lasting(name: str, equals: str, value: str) -> str:
    if name in _OWN_OPTIONS:
        raise ServiceError(f"The service sets {name} itself. For a proxy with your own, use `mitmcodex serve`.")
    if name == "codex_plugins":
        plugins = (re.fullmatch(r"(.*\.py)(:\w+)?|(.*)", part.strip(), re.DOTALL) for part in value.split(","))
        value = ",".join(_absolute(each[1]) + (each[2] or "") if each[1] else each[0] for each in plugins if each)
    elif name in _APPENDED and value.removeprefix("+").strip():
        value = "+" + _absolute(value.removeprefix("+"))
    elif name in _PATH_OPTIONS:
        value = _absolute(value)
    return name + equals + value


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute()) if path.strip() else path  # noqa: PTH111 - it never raises
