"""Point a program that is not Codex at the proxy, through its environment alone.

OpenAI's SDKs read OPENAI_BASE_URL. The Codex that a Codex SDK starts does not, and no variable sets its base URL, so
it gets the proxy as a forward proxy. mitm/tether.py lets every other host pass unread.
"""

import contextlib
import os
import re
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from mitmcodex.launch.codex import loopback_exemption, trusted_ca
from mitmcodex.launch.tools import Readiness

RECIPE = (
    "A Codex that it starts needs `-c openai_base_url=$OPENAI_BASE_URL` to use the proxy. "
    "In Codex's SDKs, that is `baseUrl` or `config_overrides`."
)
_CERTIFICATE = re.compile(rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----[^-]+-----END [A-Z ]+-----")


@contextlib.contextmanager
def variables(url: str, readiness: Readiness) -> Iterator[dict[str, str]]:
    """Those to add. The user's own proxy stays in place, since our tunnels cannot pass through it.

    A replay comes first even then: it must not reach the backend.
    """
    added = {"OPENAI_BASE_URL": f"{url}/v1", **loopback_exemption(os.environ)}
    proxies = urllib.request.getproxies_environment()
    own = proxies.get("https") or proxies.get("all") or ""
    if own and not readiness["is_replay"]:
        yield added
        return
    with tempfile.TemporaryDirectory(prefix="mitmcodex-") as folder:
        bundle = Path(folder, "ca.pem")
        bundle.write_bytes(b"\n".join(map(_certificates, (readiness["ca_file"], trusted_ca()))))
        # Codex prefers the upper case, and Python the lower, so Python's own requests go as they did.
        yield {**added, "https_proxy": own, "HTTPS_PROXY": url, "CODEX_CA_CERTIFICATE": str(bundle)}


def _certificates(path: str | None) -> bytes:
    with contextlib.suppress(OSError):  # outside a replay, the proxy has refused such a file already
        return b"\n".join(_CERTIFICATE.findall(Path(path).read_bytes())) if path else b""
    return b""
