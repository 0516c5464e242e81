"""What `mitmcodex on` was asked for. This is a stored format, and may hold credentials."""

from pathlib import Path
from typing import Literal

import msgspec

from mitmcodex.channel import HOST
from mitmcodex.service import ServiceError, files

VERSION = 1
KEYS = ("openai_base_url", "chatgpt_base_url")

type ManagerName = Literal["systemd", "launchd", "windows", "none"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    port: int
    """For turns. Codex's side requests use the next one, since they need another origin."""
    python: str
    manager: ManagerName
    codex_home: str
    options: list[str] = []
    """The values of `--set`."""
    environment: dict[str, str] = {}
    gateway: str | None = None
    side_gateway: str | None = None
    """Where Codex sent its turns and its side requests before, if not to OpenAI."""
    replaced: dict[str, str] = {}
    """The earlier values of `KEYS` in config.toml."""
    made_config: bool = False

    def __repr__(self) -> str:
        return f"Settings(port={self.port})"

    @property
    def config(self) -> Path:
        return Path(self.codex_home, "config.toml")

    @property
    def url(self) -> str:
        return urls(self.port)[KEYS[0]]

    @property
    def option_names(self) -> list[str]:
        return list(dict.fromkeys(spec.partition("=")[0] for spec in self.options))

    def option(self, name: str) -> str | None:
        """Return the last value that `--set` gave an option."""
        newest_first = (spec.partition("=") for spec in reversed(self.options))
        return next((value for option, _, value in newest_first if option == name), None)


class _Versioned(msgspec.Struct):
    version: int


def urls(port: int) -> dict[str, str]:
    """Return the values for Codex's config that lead to a service on this port."""
    return {KEYS[0]: f"http://{HOST}:{port}/backend-api/codex", KEYS[1]: f"http://{HOST}:{port + 1}/backend-api/"}


def path() -> Path:
    return files.folder() / "settings.json"


def load() -> Settings | None:
    """Return the settings, or None if the service is off. Raises `ServiceError`."""
    try:
        stored = path().read_bytes()
        if (version := msgspec.json.decode(stored, type=_Versioned).version) > VERSION:
            raise ServiceError(
                f"{path()} is from a newer mitmcodex (format {version}). Upgrade, or run `mitmcodex off`."
            )
        return msgspec.json.decode(stored, type=Settings)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ServiceError(f"Cannot read {path()}: {reason}. Run `mitmcodex off`, and then `on` again.") from None


def save(settings: Settings) -> None:
    files.write(path(), msgspec.json.format(msgspec.json.encode(settings)) + b"\n")
