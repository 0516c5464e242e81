"""What we read from a flow, and note on it."""

from collections.abc import Iterator

from mitmproxy import flow as flows
from mitmproxy import http

from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.protocol import headers


def header_items(message: http.Message) -> Iterator[tuple[str, str]]:
    for name, value in message.headers.fields:
        yield name.decode("latin-1").lower(), value.decode(errors="replace")


def take_credentials(request: http.Request) -> dict[str, str]:
    taken = {name: value for name, value in header_items(request) if name in headers.CREDENTIALS}
    for name in taken:
        del request.headers[name]
    return taken


def forwardable(message: http.Message) -> dict[str, str]:
    return headers.forwardable(header_items(message))


def record_turn(flow: http.HTTPFlow, known: TurnMetadata) -> None:
    before = flow.metadata.get(metadata.KEY, {}).get("comment", "")
    flow.metadata[metadata.KEY] = stored = known.dump()
    if known.kind == "turn":
        stored["comment"] = known.summary()
        if flow.comment == before:  # a comment by the user or an addon stays
            flow.comment = stored["comment"]


def metadata_of(flow: flows.Flow) -> TurnMetadata | None:
    """None for a flow that is not Codex's, or whose record cannot be read."""
    try:
        return TurnMetadata.load(flow.metadata[metadata.KEY]) if metadata.KEY in flow.metadata else None
    except Unreadable:
        return None


def kind_of(flow: flows.Flow) -> str | None:
    """`metadata_of(flow).kind`, but cheap enough for every hook."""
    stored = flow.metadata.get(metadata.KEY)
    return stored.get("kind") if isinstance(stored, dict) else None
