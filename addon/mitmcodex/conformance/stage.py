"""What the checks of one run share: the proxy's address, the fake backend, and what is known of the proxy so far."""

import re
import secrets
from collections.abc import Callable

import attrs

from mitmcodex.protocol.jsontext import as_list, dumps
from mitmcodex.testing import FakeAccount, FakeBackend, Received, Reply

TAGS = re.compile(r"chk[0-9a-f]{8}")
DEFAULT_MODEL = "gpt-5.5"


class Failed(Exception):
    """The proxy failed a check. The message says what should have happened, and what did."""


class Skipped(Exception):
    """A check does not apply to this proxy. The message says why."""


@attrs.define(eq=False)
class Stage:
    url: str
    backend: FakeBackend
    login: FakeAccount
    """Codex's own."""
    model: str | None = None
    timeout: float = 10.0
    silence: float = 11.0
    """How long the backend is silent in `slow-first-byte`."""
    takes_sockets: bool = True
    """False if the proxy refused the first upgrades, and while a check is played again in POSTs."""
    takes_posts: bool | None = None
    """Whether a plain conversation works in POSTs, once that has been tried."""
    was_upset: bool = False
    """Whether the backend has failed a request on purpose, for which a pool may bench its account."""
    limit_resets_at: int = 0
    """When the usage limit ends that the backend has reported, in Unix seconds."""
    hangs: list[bool] = attrs.field(factory=lambda: [False])
    """For each check, whether it ran out of time. The last is the running one."""
    damaged_kinds: set[str] | None = None
    """The kinds of item that the proxy damages even in a plain conversation, once that has been tried."""
    responders: dict[str, Callable[[Received], Reply]] = attrs.field(factory=dict)
    """For the tag of each thread, what the backend answers it now."""
    _latest_tag: str = ""

    def __attrs_post_init__(self) -> None:
        self.backend.respond = lambda seen: self.responders.get(self.owner(seen), lambda _: Reply())(seen)

    @property
    def patience(self) -> float:
        """How long to wait for the proxy. It shrinks after two hangs, so that a proxy that always hangs ends soon."""
        earlier = sum(self.hangs[:-1])
        if earlier < 2:
            return self.timeout
        if not self.hangs[-2]:
            return self.timeout / 3
        return self.timeout / (10 if earlier < 6 else 25)

    def new_tag(self) -> str:
        self._latest_tag = f"chk{secrets.token_hex(4)}"
        return self._latest_tag

    def owner(self, seen: Received) -> str:
        """Return the tag of the thread that a request is from: the last one in it, or else the newest thread's."""
        for item in reversed(as_list(seen.body.get("input"))):
            if found := TAGS.search(dumps(item).decode()):
                return found[0]
        return self._latest_tag
