"""Where Codex sends its requests, going by its config.toml and the environment."""

import contextlib
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import attrs
from yarl import URL

from mitmcodex.cli.doctor import Note
from mitmcodex.mitm.serve.guard import is_loopback
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.text import decode_saved

BASE_PATH = "/backend-api/codex"
_EXAMPLE = f'openai_base_url = "http://127.0.0.1:8080{BASE_PATH}"'
_OPENAI_HOSTS = ("chatgpt.com", "api.openai.com")


class BadConfig(Exception):
    """The message names the cause and the way out."""


def _url(name: str, given: object) -> URL:
    """Without its user, password and query, so that it is safe to print and to dial."""
    with contextlib.suppress(ValueError):
        url = URL(as_text(given).strip())
        if url.scheme in ("http", "https") and url.host and url.host.isprintable():
            return url.origin().with_path(url.path.rstrip("/"))
    raise BadConfig(f"{name} is not an http:// or https:// URL. Give one such as http://127.0.0.1:8080{BASE_PATH}.")


@attrs.frozen
class Config:
    path: Path
    settings: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    is_utf8: bool = True

    @classmethod
    def read(cls, path: Path) -> "Config":
        """A file that is not there has no settings."""
        try:
            data = path.read_bytes()
            return cls(path, tomllib.loads(decode_saved(data)), is_utf8=b"\0" not in data)
        except FileNotFoundError:
            return cls(path)
        except OSError as error:
            raise BadConfig(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise BadConfig(f"{path} is not UTF-8 (line {line}), so Codex will not start. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise BadConfig(f"{path} is not valid TOML, so Codex will not start: {error}.") from None

    @property
    def provider(self) -> str:
        return as_text(self.settings.get("model_provider")) or "openai"

    @property
    def base_url(self) -> URL | None:
        """None if Codex goes to OpenAI's own hosts. Raises `BadConfig`."""
        name, given = "openai_base_url", self.settings.get("openai_base_url")
        if self.provider != "openai":
            name = f"model_providers.{self.provider}.base_url"
            given = as_object(as_object(self.settings.get("model_providers")).get(self.provider)).get("base_url")
        url = None if given in (None, "") else _url(name, given)
        return None if url and url.host in _OPENAI_HOSTS else url

    @property
    def log_database(self) -> Path:
        folder = as_text(self.settings.get("sqlite_home")) or os.environ.get("CODEX_SQLITE_HOME", "")
        return self.path.parent / os.path.expanduser(folder) / "logs_2.sqlite"  # noqa: PTH111 - it never raises


def forward_proxy(environment: Mapping[str, str] = os.environ) -> URL | None:
    """A proxy on this machine that the environment sends HTTPS through. Any other is not ours to dial."""
    given = _variable("HTTPS_PROXY", environment) or _variable("ALL_PROXY", environment)
    try:
        url = _url("HTTPS_PROXY", given if "//" in given else f"http://{given}")
    except BadConfig:
        return None
    return url.origin() if is_loopback(url.host or "") else None


def check(config: Config) -> Iterator[Note]:
    """Raises `BadConfig`."""
    if not config.is_utf8:
        yield Note("problem", f"{config.path} is UTF-16 or UTF-32, so Codex will not start. Save it as UTF-8.")
    if table := next(_tables_with("openai_base_url", config.settings), None):
        advice = "Move the line to the top of the file, above every [table]."
        yield Note("problem", f"openai_base_url is inside [{table}], where Codex ignores it. {advice}")
    if config.provider != "openai":
        effect = "Codex then ignores openai_base_url, and may hide earlier threads from `codex resume`"
        yield Note("warning", f"model_provider is {config.provider}. {effect}. Remove it, and set openai_base_url.")
    if base := config.base_url:
        yield Note("ok", f"Codex's base URL is {base}.")
        yield from _bypasses(config, base)
    elif proxy := forward_proxy():
        yield Note("ok", f"HTTPS_PROXY sends Codex through {proxy}.")
        if any(map(_is_exempt, _OPENAI_HOSTS)):
            yield Note("problem", "NO_PROXY covers OpenAI's hosts, so Codex bypasses the proxy. Take them out of it.")
    elif not table:
        lack = "names no proxy" if config.path.exists() else "does not exist"
        advice = f"Start Codex with `mitmcodex run -- codex`, or put this line at the top of that file: {_EXAMPLE}"
        yield Note("warning", f"{config.path} {lack}, so Codex goes straight to OpenAI. {advice}")


def _bypasses(config: Config, base: URL) -> Iterator[Note]:
    if given := config.settings.get("chatgpt_base_url"):
        if _url("chatgpt_base_url", given).origin() == base.origin():
            effect = "Codex then swaps that origin for its workspace's, and inference silently bypasses the proxy"
            advice = "Remove it, or use another name for the host in it, such as localhost for 127.0.0.1."
            yield Note("problem", f"chatgpt_base_url has the base URL's origin. {effect}. {advice}")
    name, host = f"{base.scheme.upper()}_PROXY", base.host or ""
    if is_loopback(host) and _variable(name) and not _is_exempt(host):
        yield Note("warning", f"{name} is set, so Codex may reach the base URL through it. Add {host} to NO_PROXY.")


def _variable(name: str, environment: Mapping[str, str] = os.environ) -> str:
    """Codex tries the upper case first. Python's own lookup prefers the lower."""
    return environment.get(name) or environment.get(name.lower(), "")


def _is_exempt(host: str) -> bool:
    return any(proxy_bypass_environment(host, {"no": entry.strip()}) for entry in _variable("NO_PROXY").split(","))


def _tables_with(key: str, table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        for inner in value if isinstance(value, list) else [value]:
            if key in as_object(inner):
                yield name
            yield from (f"{name}.{deeper}" for deeper in _tables_with(key, as_object(inner)))
