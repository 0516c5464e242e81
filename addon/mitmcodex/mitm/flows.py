"""What we read from a flow, and note on it."""

from collections.abc import Callable, Iterator

from mitmproxy import command as commands
from mitmproxy import flow as flows
from mitmproxy import http

from mitmcodex.captures import metadata
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.turn import Turn
from mitmcodex.display import news
from mitmcodex.display.endings import Endings
from mitmcodex.display.news import News
from mitmcodex.mitm.internals.flow_format import request_before_edit
from mitmcodex.protocol import headers, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.routes import Route

ASKED_AGAIN = "codex_asked_again"
"""In the metadata of a turn that the user has replayed in a UI: its flow's id."""
_COMMENT = "codex_comment"
"""In the metadata of a flow that is no turn: the comment that we gave it."""
_TAGS = "codex_tags"
"""In a turn's metadata: what happened, with each tag on a line of its own, so that `~meta ^denied$` is exact."""


def header_items(message: http.Message) -> Iterator[tuple[str, str]]:
    for name, value in message.headers.fields:
        yield name.decode("latin-1").lower(), value.decode(errors="replace")


def take_credentials(request: http.Request) -> dict[str, str]:
    taken = {name: value for name, value in header_items(request) if name in headers.CREDENTIALS}
    for name in taken:
        del request.headers[name]
    return taken


def hide_login(request: http.Request, login: Credentials) -> Credentials:
    """Hide a login in a request's query and other headers. Return the credentials that can restore it."""
    login = login.with_query(request.path)
    request.data.path = login.hide(request.data.path)
    request.headers.fields = tuple((name, login.hide(value)) for name, value in request.headers.fields)
    return login


def forwardable(message: http.Message) -> dict[str, str]:
    return headers.forwardable(header_items(message))


def command[Method](name: str) -> Callable[[Method], Method]:
    """Return mitmproxy's command decorator, with types."""
    decorate: Callable[[Method], Method] = commands.command(name)
    return decorate


def record_turn(
    flow: http.HTTPFlow,
    known: TurnMetadata,
    told: News | None = None,
    *,
    drops_comment: bool = False,
) -> None:
    """Store a turn's facts, tags and comment on its flow. Without `told`, what is new is read from its bodies."""
    before, stored = flow.metadata.get(metadata.KEY, {}), known.dump()
    if known.kind != "turn":
        flow.metadata[metadata.KEY] = stored
        return
    if told is None:
        request = Turn.posted(Route(), forwardable(flow.request), flow.request.get_content(strict=False) or b"").request
        known = known if known.thread_kind else known.in_thread(Thread.of(request))
        answer = flow.response.get_content(strict=False) if flow.response and known.outcome == "denied" else None
        reply = AssembledReply.of(sse.decode(answer)).items if answer else ()
        told = News.of(known, request.items, Endings.of(known, request.items, reply))
    ours = flow.comment if drops_comment else before.get("comment", "")
    shown = {"news": told.text, "action": told.action, "searched": told.whole, "action_failed": told.has_failure}
    flow.metadata[metadata.KEY] = stored | shown | {"flow": flow.id, "comment": ours}
    notes = notes_of(flow, known)
    flow.metadata[_TAGS] = "".join(f"\n{tag}" for tag in news.tags(known, notes))
    set_comment(flow, news.comment(known, told, notes))


def stored_news(flow: flows.Flow) -> News | None:
    """Return what `record_turn` stored as new in a turn, or None for a flow of a release that stored less."""
    stored = flow.metadata.get(metadata.KEY, {})
    if "action_failed" not in stored:
        return None
    text, action, whole = (as_text(stored.get(key)) for key in ("news", "action", "searched"))
    return News(text, action, whole, bool(stored["action_failed"]))


def has_unsent_edit(flow: flows.Flow, known: TurnMetadata) -> bool:
    """Whether the user has changed the request of a turn that has ended."""
    return known.outcome != "running" and request_before_edit(flow) is not None


def notes_of(flow: flows.Flow, known: TurnMetadata) -> list[str]:
    has_failure = (stored_news(flow) or News()).has_failure
    notes = news.notes_on(known, is_resent=flow.is_replay == "request", has_failure=has_failure)
    notes += ["edited", "not sent"] * has_unsent_edit(flow, known)
    notes += ["asked again"] * (flow.metadata.get(ASKED_AGAIN) == flow.id)  # a duplicate has the metadata too
    return states_of(flow) + [note for note in dict.fromkeys(notes) if not (flow.intercepted and note == "running")]


def states_of(flow: flows.Flow) -> list[str]:
    """Name the states that mitmweb shows only in its path column, which we hide."""
    return ["held"] * flow.intercepted + ["marked"] * bool(flow.marked)


def set_comment(flow: flows.Flow, text: str) -> None:
    """Set a flow's comment, unless the user or another addon has written one."""
    if not has_own_comment(flow):
        flow.comment = text
    if flow_kind(flow) == "turn":
        flow.metadata[metadata.KEY]["comment"] = text
        flow.metadata.pop(_COMMENT, None)
    else:
        flow.metadata[_COMMENT] = text


def has_own_comment(flow: flows.Flow) -> bool:
    """Whether the user or another addon wrote the flow's comment."""
    stored = flow.metadata[metadata.KEY] if flow_kind(flow) else {}
    return flow.comment not in ("", stored.get("comment"), flow.metadata.get(_COMMENT), socket_comment(flow))


def socket_comment(flow: flows.Flow) -> str:
    return f"socket of thread {flow.metadata[metadata.KEY].get('thread') or '-'}" if flow_kind(flow) == "socket" else ""


def metadata_of(flow: flows.Flow) -> TurnMetadata | None:
    """Load a flow's facts. Returns None if the flow is not Codex's, or they cannot be read."""
    try:
        return TurnMetadata.load(flow.metadata[metadata.KEY]) if metadata.KEY in flow.metadata else None
    except Unreadable:
        return None


def flow_kind(flow: flows.Flow) -> str | None:
    """Return `metadata_of(flow).kind`, cheaply enough for every hook."""
    stored = flow.metadata.get(metadata.KEY)
    return stored.get("kind") if isinstance(stored, dict) else None
