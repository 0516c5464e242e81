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
def variables(url: str, ready: Ready, route: CodexRoute, base_urls: BaseUrls) -> Iterator[dict[str, str]]:
    """Yield the variables to add. The user's own proxy stays in place, since our tunnels cannot pass through it.

    A replay comes first even then: it must not reach the backend.
    """
    scheme = "http" if (base_urls.codex or "").startswith("http:") else "https"
    own = NetworkVariables(route.environment, route.system)
    # Once NO_PROXY is set, Python no longer asks the system for its proxy.
    added = {"OPENAI_BASE_URL": f"{url}/v1", **own.from_system, **route.variables.exempting(HOST)}
    if route.variables.proxy(scheme) and not ready.is_replay:
        yield added
        return
    added[f"{scheme.upper()}_PROXY"] = url
    if not route.system.ignores_case:
        # Codex prefers the upper case, and Python the lower, so Python's own requests go as they did.
        added[f"{scheme}_proxy"] = own.proxy(scheme) or ""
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


def _certificates(path: str | None) -> bytes:
    with contextlib.suppress(OSError):  # outside a replay, the proxy has refused such a file already
        return b"\n".join(_CERTIFICATE.findall(Path(path).read_bytes())) if path else b""
    return b""
