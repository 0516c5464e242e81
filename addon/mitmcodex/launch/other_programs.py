"""Point a program that is not Codex at the proxy, through its environment alone.

OpenAI's SDKs read OPENAI_BASE_URL. The Codex that a Codex SDK starts does not, and no variable sets its base URL, so
it gets the proxy as a forward proxy. mitm/tether.py lets every other host pass unread.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from mitmcodex.channel import HOST
from mitmcodex.channel.events import Ready
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.route import CodexRoute
from mitmcodex.launch.variables import NetworkVariables

RECIPE = (
    "A Codex that it starts needs `-c openai_base_url=$OPENAI_BASE_URL` to use the proxy. "
    "In Codex's SDKs, that is `baseUrl` or `config_overrides`."
)
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END [A-Z ]+-----")


@contextlib.contextmanager
def variables(
    url: str, ready: Ready, route: CodexRoute, base_urls: BaseUrls, *, uses_service: bool = False
) -> Iterator[dict[str, str]]:
    """Yield the variables to add. The user's own proxy stays in place, since our tunnels cannot pass through it.

    A replay comes first even then: it must not reach the backend. `uses_service` says that Codex's config points at
    the proxy of `mitmcodex on`.
    """
    scheme = "http" if (base_urls.codex or "").startswith("http:") else "https"
    own = NetworkVariables(route.environment, route.system)
    # Once NO_PROXY is set, Python no longer asks the system for its proxy.
    added = {"OPENAI_BASE_URL": f"{url}/v1", **own.from_system, **route.variables.exempting(HOST)}
    if route.variables.proxy(scheme) and not ready.is_replay:
        yield added
        return
    added |= _for_codex(f"{scheme}_proxy", url, own.proxy(scheme) or "", route)
    if uses_service:
        added |= _past_the_service(url, ready, route, own)
    if ready.is_replay and route.with_variables(added).variables.proxy(scheme) != url:
        raise click.ClickException(
            f"{route.env_file} sets {scheme.upper()}_PROXY, which would take a Codex around the replay and to the live "
            "backend. Set CODEX_HOME to a folder without that line."
        )
    with contextlib.ExitStack() as cleanup:
        try:
            bundle = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mitmcodex-")), "ca.pem")
            bundle.write_bytes(b"\n".join(map(_certificates, (ready.ca_file, route.variables.ca_file))))
        except OSError as error:
            reason = f"Cannot write a temporary file: {error.strerror}."
            raise click.ClickException(f"{reason} Free some space, or set TMPDIR to another folder.") from None
        yield {**added, "CODEX_CA_CERTIFICATE": str(bundle)}


def _for_codex(name: str, value: str, for_python: str, route: CodexRoute) -> dict[str, str]:
    """Set a proxy variable. Codex prefers the upper case, and Python the lower, so Python's requests go as they did."""
    return {name.upper(): value} | ({} if route.system.ignores_case else {name: for_python})


def _past_the_service(url: str, ready: Ready, route: CodexRoute, own: NetworkVariables) -> dict[str, str]:
    """Keep a Codex from going straight to the service, which NO_PROXY usually exempts, and so around this proxy."""
    added: dict[str, str] = {}
    if ready.is_replay or not route.variables.proxy("https"):  # for a Codex with a home of its own
        added |= _for_codex("https_proxy", url, own.proxy("https") or "", route)
    others = [host for host in own.exempt_hosts if not NetworkVariables({"NO_PROXY": host}).is_exempt(HOST)]
    # An empty NO_PROXY would leave Codex the lower-case one.
    added |= _for_codex("no_proxy", ",".join(others) or "invalid", ",".join([*own.exempt_hosts, HOST]), route)
    if ready.is_replay and route.with_variables(added).variables.is_exempt(HOST):
        raise click.ClickException(
            f"{route.env_file} sets NO_PROXY, which would take a Codex around the replay and to the live backend. "
            "Run `mitmcodex off`, or set CODEX_HOME to another folder."
        )
    return added


def _certificates(path: str | None) -> bytes:
    with contextlib.suppress(OSError):  # outside a replay, the proxy has refused such a file already
        return b"\n".join(_CERTIFICATE.findall(Path(path).read_bytes())) if path else b""
    return b""
