"""Whether Codex's daemon takes the way that this environment would. It keeps the variables of its first start."""

from collections.abc import Iterator

import attrs
from yarl import URL

from mitmcodex.doctor import Note, proxy
from mitmcodex.doctor.config import forward_proxy
from mitmcodex.launch import daemon
from mitmcodex.launch.route import CodexRoute


def check(route: CodexRoute, base: URL | None) -> Iterator[Note]:
    if (environment := daemon.environment(route.home)) is None:
        return
    kept = attrs.evolve(route, environment=environment).variables
    wanted, used = forward_proxy(route.variables), forward_proxy(kept)
    advice = f"{daemon.STOP}, or start Codex with --no-daemon."
    if wanted and not base and used != wanted:
        effect = "the terminal UI goes around the proxy"
        yield Note("problem", f"Codex's daemon started without this HTTPS_PROXY, so {effect}. {advice}")
    elif wanted and not base and kept.ca_file != route.variables.ca_file:
        yield Note("problem", f"Codex's daemon started with another CODEX_CA_CERTIFICATE, and keeps it. {advice}")
    elif used and used != wanted:
        cause = f"Codex's daemon has kept HTTPS_PROXY={used} from its start"
        if proxy.is_listening(used):
            yield Note("warning", f"{cause}. {advice}")
        else:
            yield Note("problem", f"{cause}, and nothing answers there. {advice}")
    else:
        yield Note("ok", "Codex's daemon is running, and takes the same way.")
