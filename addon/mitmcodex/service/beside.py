"""Where the service sends requests. `run` and `resend` go straight there, so that no turn passes two proxies."""

import contextlib

from mitmcodex.launch.home import codex_home
from mitmcodex.launch.route import unless_openai
from mitmcodex.service import ServiceError, config_lines, settings
from mitmcodex.service.settings import KEYS

IS_SERVICE = "MITMCODEX_IS_SERVICE"
"""This variable is set in the service's own proxy."""


def gateways() -> dict[str, str | None]:
    """Map each URL of the service, spelt as in `BaseUrls`, to the gateway behind it. None stands for OpenAI."""
    if known := _settings():
        return dict(
            zip(map(_spelt, settings.urls(known.port).values()), (known.gateway, known.side_gateway), strict=True)
        )
    # The service may be that of another state folder. Codex's config still tells what it has replaced.
    text = ""
    with contextlib.suppress(ServiceError):
        text = config_lines.read(codex_home() / "config.toml")
    if not (found := config_lines.ours(text)):
        return {}
    before, behind = config_lines.parsed(config_lines.removed(text, None)) or {}, {}
    for key, url in found.items():
        gateway = unless_openai(key, before.get(key))
        behind[_spelt(url)] = str(gateway / "codex" if key == KEYS[1] else gateway) if gateway else None
    return behind


def _settings() -> settings.Settings | None:
    with contextlib.suppress(ServiceError):
        return settings.load()
    return None


def _spelt(url: str) -> str:
    return f"{url}codex" if url.endswith("/") else url
