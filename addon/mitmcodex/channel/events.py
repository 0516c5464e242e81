"""What a proxy tells the process that started it."""

from typing import Literal

import msgspec


class Listening(msgspec.Struct, frozen=True, tag=True):
    """The addon is loaded, and the proxy takes connections."""

    port: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The proxy of `mitmcodex run` or `on` has started without an error, so Codex may use it."""

    wants_side_requests: bool
    """Whether Codex's usage and workspace checks should come to the proxy too."""
    needs_token: bool
    is_replay: bool
    may_keep_text: bool
    """False under `codex_history=off`."""
    ca_file: str
    """mitmproxy's certificate, with its key. A user who brings their own CA has no other file."""


class Notice(msgspec.Struct, frozen=True, tag=True):
    """Something that the user must not miss."""

    text: str
    is_warning: bool = False
    topic: str = ""
    """Set on one that comes again and again in other words. Of those with one topic, the latest is enough."""


class FirstTurn(msgspec.Struct, frozen=True, tag=True):
    """A client's first turn, other than a prewarm, has ended."""


class Conversed(msgspec.Struct, frozen=True, tag=True):
    """A conversation's first turn through this proxy has ended."""

    id: str


class Relayed(msgspec.Struct, frozen=True, tag=True):
    """A turn went out under `codex_websockets=relay`. Each value is sent once."""

    is_on_socket: bool
    """False if it fell back to HTTPS."""


class Drift(msgspec.Struct, frozen=True, tag=True):
    """An action in a replay has ended as recorded, and printed something else. Secrets and folders are masked."""

    action: str
    recorded: str
    live: str


class Draining(msgspec.Struct, frozen=True, tag=True):
    """The proxy has been asked to stop, and waits for its running turns."""

    seconds: int
    """The longest that it will wait."""


class QuotaWindow(msgspec.Struct, frozen=True):
    title: str
    used_percent: float
    reset_at: int | None


class Conversation(msgspec.Struct, frozen=True):
    """A conversation as `mitmcodex status` shows it. Its texts are printable."""

    id: str
    name: str
    project: str
    model: str
    account: str | None
    """None for the client's own login."""
    context_tokens: int | None
    state: Literal["thinking", "acting", "idle"]
    action: str
    since: float
    observed_denial: str | None
    """The latest denial that a plugin in `observe` mode did not enforce."""
    quota: list[QuotaWindow]
    """That of its account, as the latest response gave it."""


class Activity(msgspec.Struct, frozen=True, tag=True):
    """What the proxy is doing. It is sent only when the starter asks."""

    conversations: list[Conversation]


type Event = Listening | Ready | Notice | FirstTurn | Conversed | Relayed | Drift | Draining | Activity
