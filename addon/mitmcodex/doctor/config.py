"""Check that Codex's config and variables lead it to the proxy."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from yarl import URL

from mitmcodex.doctor import Note
from mitmcodex.launch.route import OPENAI_HOSTS, BadConfig, CodexRoute, without_secrets
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.protocol.addresses import is_loopback
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.routes import BASE_PATH


def log_database(route: CodexRoute) -> Path:
    folder = route.environment.get("CODEX_SQLITE_HOME", "")
    with contextlib.suppress(BadConfig):  # `check` reports it
        folder = as_text(route.setting("sqlite_home")) or folder
    return route.home / os.path.expanduser(folder) / "logs_2.sqlite"  # noqa: PTH111 - it never raises


def forward_proxy(variables: NetworkVariables) -> URL | None:
    """Return the proxy on this machine that the variables send HTTPS through, if any. No other is dialled."""
    with contextlib.suppress(ValueError):
        url = URL(variables.proxy("https") or "")
        return url.origin() if url.scheme in ("http", "https") and is_loopback(url.host or "") else None
    return None


def check(route: CodexRoute) -> Iterator[Note]:
    """Yield notes on Codex's config and variables. Raises `BadConfig`."""
    config = route.files[-1]
    if not config.is_utf8:
        yield Note("problem", f"{config.path} is UTF-16 or UTF-32, so Codex will not start. Save it as UTF-8.")
    if table := next(_tables_with("openai_base_url", config.settings), None):
        advice = "Move the line to the top of the file, above every [table]."
        yield Note("problem", f"openai_base_url is inside [{table}], where Codex ignores it. {advice}")
    if route.provider != "openai":
        effect = "Codex then ignores openai_base_url, and may hide earlier threads from `codex resume`"
        yield Note("warning", f"model_provider is {route.provider}. {effect}. Remove it, and set openai_base_url.")
    if base := route.base_url:
        yield Note("ok", f"Codex's base URL is {without_secrets(base)}.")
        yield from _bypasses(route, base)
    elif proxy := forward_proxy(route.variables):
        yield Note("ok", f"{_named(route, route.variables.proxy_variable('https'))} sends Codex through {proxy}.")
        if any(map(route.variables.is_exempt, OPENAI_HOSTS)):
            effect = "covers OpenAI's hosts, so Codex bypasses the proxy"
            yield Note("problem", f"{_named(route, 'NO_PROXY')} {effect}. Take them out of it.")
    elif not table:
        lack = "names no proxy" if config.path.exists() else "does not exist"
        advice = "Run `mitmcodex on`, or start Codex with `mitmcodex run -- codex`."
        yield Note("warning", f"{config.path} {lack}, so Codex goes straight to OpenAI. {advice}")


def check_both_urls(route: CodexRoute, has_pool: bool) -> Iterator[Note]:
    """Yield a note if only one of the two base URLs leads to this machine. Raises `BadConfig`."""
    base, side = route.base_url, route.side_url
    if route.provider != "openai":
        return
    if base and not side and is_loopback(base.host or "") and base.path == BASE_PATH:
        other = base.origin().with_host("127.0.0.1" if base.host == "localhost" else "localhost")
        effect = "Codex then goes by its own login's quota, and blocks input when that is spent, whatever the pool has"
        advice = f'Add this line below openai_base_url: chatgpt_base_url = "{other}/backend-api/"'
        yield Note("problem" if has_pool else "warning", f"chatgpt_base_url is not set. {effect}. {advice}")
    elif side and not base and is_loopback(side.host or ""):
        cause = f"Only chatgpt_base_url points at {side.origin()}, so Codex's turns do not go there"
        yield Note("warning", f"{cause}. Set openai_base_url too, or run `mitmcodex on`.")


def _bypasses(route: CodexRoute, base: URL) -> Iterator[Note]:
    side, variables = route.side_url, route.variables
    if side and side.origin() == base.origin():
        effect = "Codex then swaps that origin for its workspace's, and inference silently bypasses the proxy"
        advice = "Remove it, or use another name for the host in it, such as localhost for 127.0.0.1."
        yield Note("problem", f"chatgpt_base_url has the base URL's origin. {effect}. {advice}")
    for host, url in {url.host or "": url for url in (side, base) if url}.items():
        is_proxied = variables.would_proxy_loopback(host) if url.scheme == "http" else variables.proxy_for(str(url))
        if is_loopback(host) and is_proxied:
            cause = f"{_named(route, variables.proxy_variable(url.scheme))} is set"
            effect = f"Codex sends its requests for {host}, with its login, to that proxy"
            yield Note("warning", f"{cause}, so {effect}. Add {host} to {_named(route, 'NO_PROXY')}.")


def _named(route: CodexRoute, variable: str | None) -> str:
    """Return a variable's name, with the file that sets it if that is Codex's .env. None is the system's setting."""
    if variable is None:
        return "The system's proxy"
    name = route.variables.spelling(variable)
    return f"{name} in {route.env_file}" if name in route.loaded else name


def _tables_with(key: str, table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        for inner in value if isinstance(value, list) else [value]:
            if key in as_object(inner):
                yield name
            yield from (f"{name}.{deeper}" for deeper in _tables_with(key, as_object(inner)))
