"""Work out where Codex sends its requests, from its config files, its .env and the environment.

`run` and `doctor` both go by this. A project's own .codex/config.toml does not count, since Codex takes no URL from it.
"""

import contextlib
import io
import os
import string
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import click
from yarl import URL

from mitmcodex.launch.home import codex_home
from mitmcodex.launch.system import System, this_system
from mitmcodex.launch.variables import NetworkVariables
from mitmcodex.protocol.addresses import is_loopback
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.routes import BASE_PATH
from mitmcodex.protocol.text import decode_saved, printable

OPENAI_HOSTS = ("chatgpt.com", "api.openai.com")
BASE_URLS = "MITMCODEX_BASE_URLS"
"""The variable in which `run` and `on` tell their proxy where its clients would have gone."""
SYSTEM_FOLDER = (
    Path(os.environ.get("PROGRAMDATA", "C:/ProgramData"), "OpenAI", "Codex")
    if sys.platform == "win32"
    else Path("/etc/codex")
)


class BadConfig(click.ClickException):
    """Codex's configuration cannot be used. The message names the cause and the way out."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@attrs.frozen
class ConfigFile:
    path: Path
    settings: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    is_utf8: bool = True

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        """Read one of Codex's config files. One that is not there has no settings. Raises `BadConfig`."""
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return cls(path)
        except OSError as error:
            raise BadConfig(f"Cannot read {path}: {error.strerror}.") from None
        import tomlkit  # Codex reads TOML 1.1, which tomllib does not

        try:
            return cls(path, tomlkit.loads(decode_saved(data)).unwrap(), is_utf8=b"\0" not in data)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise BadConfig(f"{path} is not UTF-8 (line {line}), so Codex will not start. Save it as UTF-8.") from None
        except (tomlkit.exceptions.TOMLKitError, RecursionError) as error:
            raise BadConfig(f"{path} is not valid TOML, so Codex will not start: {error}.") from None


@attrs.frozen(slots=False)
class CodexRoute:
    home: Path = attrs.field(factory=codex_home)
    environment: Mapping[str, str] = attrs.field(factory=lambda: os.environ, repr=False)
    """What Codex starts with, before it loads its .env."""
    user_files: Sequence[str] = ("config.toml",)
    """The config files in `home` that apply. Later ones win."""
    overrides: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """The values of `-c`."""
    system: System = attrs.field(factory=this_system)

    @cached_property
    def files(self) -> list[ConfigFile]:
        """The system's and the user's config files, which `-c` wins over. Raises `BadConfig`."""
        paths = SYSTEM_FOLDER / "config.toml", *(self.home / name for name in self.user_files)
        return [ConfigFile.read(path) for path in paths]

    @cached_property
    def managed(self) -> ConfigFile:
        """An administrator's settings, which win even over `-c`. Raises `BadConfig`."""
        return ConfigFile.read((self.home if sys.platform == "win32" else SYSTEM_FOLDER) / "managed_config.toml")

    @property
    def env_file(self) -> Path:
        return self.home / ".env"

    @cached_property
    def loaded(self) -> dict[str, str]:
        """The variables that Codex takes from its .env. They replace those of the environment."""
        from dotenv.parser import parse_stream  # the proxy does without it

        loaded: dict[str, str] = {}
        with contextlib.suppress(OSError):
            text = self.env_file.read_text(encoding="utf-8", errors="replace")
            for line in parse_stream(io.StringIO(text)):
                if line.key and line.value is not None and not line.key.upper().startswith("CODEX_"):
                    known = dict.fromkeys(string.Template(line.value).get_identifiers(), "") | loaded
                    value = string.Template(line.value).safe_substitute({**known, **self.environment})
                    loaded[self.system.spelling(line.key)] = value
        return loaded

    @property
    def variables(self) -> NetworkVariables:
        return NetworkVariables({**self.environment, **self.loaded}, self.system)

    def with_variables(self, added: Mapping[str, str]) -> "CodexRoute":
        return attrs.evolve(self, environment={**self.environment, **added})

    def setting(self, *keys: str) -> object:
        """The value that wins for a key, or for a path of keys through tables. Raises `BadConfig`."""
        found = None
        for settings in (*(file.settings for file in self.files), self.overrides, self.managed.settings):
            for table in keys[:-1]:
                settings = as_object(settings.get(table))
            found = settings.get(keys[-1], found)
        return found

    @property
    def provider(self) -> str:
        return as_text(self.setting("model_provider")) or "openai"

    @property
    def base_url(self) -> URL | None:
        """Where Codex sends its turns, or None for OpenAI's own hosts. Raises `BadConfig`."""
        keys = ("openai_base_url",) if self.provider == "openai" else ("model_providers", self.provider, "base_url")
        return unless_openai(".".join(keys), self.setting(*keys))

    @property
    def side_url(self) -> URL | None:
        """Where Codex sends its usage and workspace checks, or None for OpenAI's own host. Raises `BadConfig`."""
        return unless_openai("chatgpt_base_url", self.setting("chatgpt_base_url"))


def evident_gateway() -> URL | None:
    """Return Codex's base URL if its host or its path shows that it is neither OpenAI nor mitmcodex."""
    with contextlib.suppress(BadConfig):
        if (url := CodexRoute().base_url) and not (is_loopback(url.host or "") and url.path == BASE_PATH):
            return without_secrets(url)
    return None


def unless_openai(name: str, value: object) -> URL | None:
    """Parse the setting `name` as a base URL. Returns None if it is unset or OpenAI's own. Raises `BadConfig`."""
    if value in (None, ""):
        return None
    with contextlib.suppress(ValueError):
        url = URL(as_text(value).strip().rstrip("/"))
        if url.scheme in ("http", "https") and url.host and url.host.isprintable():
            return None if url.host in OPENAI_HOSTS else url
    raise BadConfig(f"{name} is not an http:// or https:// URL. Give one such as http://127.0.0.1:8080{BASE_PATH}.")


def without_secrets(url: URL) -> URL:
    """Drop a URL's user, password and query, so that it is safe to print and to dial."""
    return url.origin().with_path(url.path.rstrip("/"))
