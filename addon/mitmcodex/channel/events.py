"""What a proxy tells the process that started it."""

import msgspec


class Listening(msgspec.Struct, frozen=True, tag=True):
    """The addon is loaded, and the proxy takes connections."""

    port: int


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The proxy of `mitmcodex run` has started without an error, so the command may start."""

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


class FirstTurn(msgspec.Struct, frozen=True, tag=True):
    """A client's first turn, other than a prewarm, has ended."""


class Relayed(msgspec.Struct, frozen=True, tag=True):
    """A turn went out under `codex_websockets=relay`. Each value is sent once."""

    is_on_socket: bool
    """False if it fell back to HTTPS."""


type Event = Listening | Ready | Notice | FirstTurn | Relayed
