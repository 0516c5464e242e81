"""Spend a single-use refresh token exactly once, and never lose what it buys.

This blocks, and runs in a thread of its own: a thread is not cancelled with its turn, and Python
waits for it at exit.
"""

import contextlib
import json
import logging
import os
import re
import ssl
from collections.abc import Callable
from pathlib import Path

import attrs
import httpx

from mitmcodex.accounts.login import Login, digest
from mitmcodex.accounts.store import Store, StoreBusy, StoreError
from mitmcodex.protocol import errors
from mitmcodex.protocol.jsontext import as_text, peek

logger = logging.getLogger(__name__)

TOKEN_URL = "https://auth.openai.com/oauth/token"
_PERMANENT = re.compile(
    r"invalid_(grant|refresh_token)|\w*(token|session|account|user)\w*_"
    r"(expired|invalidated|reused|revoked|terminated|suspended|deleted|deactivated)"
)
_LOCK_TIMEOUT = 60.0
_STORE_WAIT = 1.0
_JOURNAL_SIZE = 64 * 1024


class DeadLogin(Exception):
    """The token server has ended this login for good, so the user must log in again."""


class RefreshFailed(Exception):
    """A refresh failed for now, and the refresh token is still good."""


class RefreshRefused(RefreshFailed):
    """The token server said no, for a reason that is not known."""


class TokenServerBusy(RefreshFailed):
    """The token server answered 429 or 5xx."""


class TokenServerUnreachable(RefreshFailed):
    """No connection to the token server was made, which is no account's fault."""


@attrs.frozen
class TokenJournal:
    """Disk space for new tokens, set aside before the old one is spent.

    The tokens go here first, so a full disk or a locked store cannot lose them. The file is gone
    again as soon as the store has them.
    """

    path: Path

    @classmethod
    def of(cls, store: Path, account: str) -> "TokenJournal":
        return cls(store.with_name(f"refresh-{digest(account)[:16]}.json"))

    def reserve(self) -> None:
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(b" " * max(0, _JOURNAL_SIZE - file.tell()))

    def write(self, replaced: Login, login: Login) -> None:
        record = {"version": 1, "replaces": digest(replaced.refresh_token), "login": login.document}
        with self.path.open("r+b", buffering=0) as file:
            file.write(json.dumps(record).encode().ljust(_JOURNAL_SIZE))
            os.fsync(file.fileno())

    def successor_of(self, stored: Login) -> Login | None:
        """Return the login that replaced `stored` and has not reached the store yet, if there is one."""
        record = peek(self.path.read_bytes()) if self.path.exists() else {}
        return Login(record["login"]) if record.get("replaces") == digest(stored.refresh_token) else None

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)


@attrs.frozen
class Refresher:
    store_path: Path
    token_url: str
    client: Callable[[], httpx.Client]

    def renew(self, name: str, stale: Login, reason: str) -> Login:
        """Return the login that follows `stale`, whether this call or another process refreshed it."""
        import filelock  # most proxies end before any token does

        journal = TokenJournal.of(self.store_path, name)
        lock = filelock.FileLock(journal.path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT, mode=0o600)
        try:
            with lock, Store(self.store_path, wait=_STORE_WAIT, create=False) as store:
                return self._renew(store, journal, name, stale, reason)
        except filelock.Timeout:
            raise RefreshFailed("another process has been refreshing it for a minute") from None
        except OSError as error:
            raise RefreshFailed(f"there is nowhere to save new tokens ({error.strerror})") from None
        except StoreError as error:
            raise RefreshFailed(str(error)) from None

    def _renew(self, store: Store, journal: TokenJournal, name: str, stale: Login, reason: str) -> Login:
        account = store.account(name)
        if account.dead:
            raise DeadLogin(account.dead)
        stored = account.login
        login = journal.successor_of(stored) or stored
        if login == stale or login.has_expired():
            try:
                journal.reserve()
                login = login.refreshed(self._exchange(login, reason))
            except (DeadLogin, RefreshFailed, OSError) as error:
                if login is stored:
                    journal.discard()  # it holds nothing
                if isinstance(error, DeadLogin):
                    with contextlib.suppress(StoreError):
                        store.replace_login(stored, login, str(error), serves_until=login.expires_at or 0.0)
                raise
            with contextlib.suppress(OSError):  # the store may yet take them
                journal.write(stored, login)
        if login != stored:
            try:
                store.replace_login(stored, login)
                journal.discard()
            except StoreBusy:
                pass  # the journal keeps them, and the next use of the account saves them
            except StoreError as error:
                logger.warning(f"The new tokens of {name} wait in {journal.path}. {error}")
        return login

    def _exchange(self, login: Login, reason: str) -> dict[str, object]:
        grant = {"client_id": login.client_id, "grant_type": "refresh_token", "refresh_token": login.refresh_token}
        try:
            with self.client() as client:
                response = client.post(self.token_url, json=grant | ({"refresh_reason": reason} if reason else {}))
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            if errors.is_caused_by(error, ssl.SSLCertVerificationError):
                raise RefreshFailed("the token server's certificate is not trusted; set codex_upstream_ca") from None
            raise TokenServerUnreachable(f"the token server cannot be reached ({type(error).__name__})") from None
        except httpx.HTTPError as error:
            raise RefreshFailed(f"the connection to the token server broke ({type(error).__name__})") from None
        reply = peek(response.content)
        if response.is_success and (reply.get("access_token") or reply.get("refresh_token")):
            return reply
        status = response.status_code
        code = as_text(errors.from_response(status, {}, response.content).error.get("code")) if status >= 400 else ""
        code = code or as_text(reply.get("error_code"))
        if (status in (400, 403) and _PERMANENT.fullmatch(code.lower()[:100])) or (status == 401 and code):
            raise DeadLogin(code.lower() if re.fullmatch(r"[A-Za-z_]{1,60}", code) else "refused")
        kind = TokenServerBusy if status >= 500 or status == 429 else RefreshRefused
        raise kind(f"the token server answered {status} without new tokens")
