"""Made-up logins, and a fake backend that takes any login."""

import json
import os
import re
import secrets
from pathlib import Path

from mitmcodex.protocol.jsontext import as_object, as_text, peek
from mitmcodex.testing import FakeAccount, FakeBackend, Received, Reply

_LIFETIME = 10 * 365 * 86400.0
_NAME = re.compile(r"made-up-[0-9a-f]{8}")


def write_login(path: Path) -> None:
    """Write a new auth.json, or keep the made-up one that is there. Raises `OSError`, also for any other file."""
    if path.is_file():
        with path.open("rb") as file:
            if _NAME.search(as_text(as_object(peek(file.read(65536)).get("tokens")).get("account_id"))):
                return
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as new:
        json.dump(_made_up(f"made-up-{secrets.token_hex(4)}").auth_json(), new, indent=2)


def open_backend(port: int) -> FakeBackend:
    """Return a backend that serves, refreshes and reports usage for any login, under any path prefix."""
    backend = FakeBackend(websockets=True, is_lenient=True, port=port, guest=FakeAccount("guest"))
    backend.routes["/oauth/token"] = _refresh
    return backend


def codex_login(backend: FakeBackend, api_key: str | None) -> FakeAccount:
    """Return the login that Codex shows the proxy: a made-up ChatGPT one, or the proxy's own key."""
    if api_key is None:
        return backend.account("codex", token_lifetime=_LIFETIME)
    login = FakeAccount("codex", api_key=True)
    login.access_token = api_key
    return login


def _made_up(name: str) -> FakeAccount:
    account = FakeAccount(name, token_lifetime=_LIFETIME)
    account.refresh_token = f"rt_{name}_{secrets.token_hex(8)}"  # a later run must know whose it is
    return account


def _refresh(seen: Received) -> Reply:
    named = _NAME.search(seen.raw.decode(errors="replace"))
    tokens = _made_up(named[0] if named else "guest").auth_json()["tokens"]
    return Reply(body={**tokens, "expires_in": int(_LIFETIME)})
