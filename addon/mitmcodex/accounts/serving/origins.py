"""Which account issued what: routing tokens and sealed reasoning are good only there."""

from collections.abc import Mapping

import attrs
from cachetools import LRUCache

from mitmcodex.accounts.account import Pin
from mitmcodex.accounts.login import digest
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request

_REMEMBERED = 4096


@attrs.define
class Origins:
    """The issuers of recent tokens and reasoning, in memory. What must outlast a restart is in the `Pin`."""

    _issuers: LRUCache[str, frozenset[str]] = attrs.field(factory=lambda: LRUCache(_REMEMBERED), repr=False)
    shown: str | None = None
    """The account whose usage a client last got, or "" if that was the client's own."""

    def issuers(self, issued: str) -> frozenset[str]:
        return self._issuers.get(issued, frozenset())

    def note(self, issued: str, account: str) -> None:
        self._issuers[issued] = self.issuers(issued) | {account}

    def note_items(self, items: list[Item], account: str) -> None:
        for item in items:
            if item.type == "reasoning":
                self.note(_key(item), account)

    def without_foreign_turn_state(self, request: Request, account: str, pin: Pin) -> Request:
        """Drop a turn-state token that another account issued. Codex keeps echoing it after the turn has moved."""
        presumed = () if pin.moved else (pin.account,)
        issuers = self.issuers(request.headers.get(TURN_STATE, "")) or presumed
        return request if account in issuers else request.without_header(TURN_STATE)

    def suspects(self, request: Request, account: str, pin: Pin) -> frozenset[str]:
        """Return the reasoning to leave out after `account` refused some: what it did not make, or else all."""
        sealed = _sealed_reasoning(request)
        return sealed - self._made_by(account, sealed, pin) or sealed

    def makers(self, request: Request, pin: Pin) -> Mapping[str, frozenset[str]]:
        """Return the new `Pin.makers` for a conversation that leaves its account with this request."""
        sealed = _sealed_reasoning(request)
        return {account: self._made_by(account, sealed, pin) for account in {*pin.makers, pin.account}}

    def _made_by(self, account: str, keys: frozenset[str], pin: Pin) -> frozenset[str]:
        noted = {key: maker for maker, made in pin.makers.items() for key in made}
        return frozenset(key for key in keys if account in self._issuers.get(key, [noted.get(key, pin.account)]))


def _sealed_reasoning(request: Request) -> frozenset[str]:
    return frozenset(_key(item) for item in request.items if item.type == "reasoning" and item.is_sealed)


def without_reasoning(request: Request, keys: frozenset[str]) -> Request:
    if not keys:
        return request
    items = tuple(item for item in request.items if item.type != "reasoning" or _key(item) not in keys)
    return attrs.evolve(request, items=items)


def _key(item: Item) -> str:
    return item.id if item.id.isascii() and item.id else digest(as_text(item.json().get("encrypted_content")))
