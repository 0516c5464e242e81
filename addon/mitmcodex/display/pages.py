"""A turn as a page to read: the one rendering behind the content views, `show` and the Markdown export."""

from collections import Counter
from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.turn import Attempt, Verdict
from mitmcodex.display import rendering
from mitmcodex.display.diff import shared_start
from mitmcodex.display.diff_page import TurnDiff
from mitmcodex.display.layout import Block, Section
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol.items import first_unanswered, is_injected
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import counted, one_line, size_text

_NOT_SETTINGS = frozenset(
    {"instructions", "tools", "client_metadata", "stream", "store", "include", "prompt_cache_key"}
)
_OLD_ITEM, _NEW_ITEM = (4, 400), (60, 6000)
"""The lines and characters that a brief page has for each."""


def whole_page(turn: CapturedTurn, *, full: bool) -> list[Section]:
    return [journey(turn), conversation(turn, full=full), reply(turn)]


def journey(turn: CapturedTurn) -> Section:
    """What happened to the turn on its way, in order."""
    meta = turn.meta
    sent = _client_sent(turn)
    was_changed = meta.edited or any(verdict.action == "rewrite" and verdict.enforced for verdict in meta.verdicts)
    blocks = [Block(sent.title) if was_changed else sent]  # what was taken out must not come back in an export
    blocks += [_verdict(verdict) for verdict in meta.verdicts if verdict.phase == "request"]
    if meta.edited:
        blocks.append(Block("edited in mitmproxy, by you or by an addon"))
    blocks += [_attempt(number, attempt) for number, attempt in enumerate(meta.attempts, 1)]
    blocks += [_verdict(verdict) for verdict in meta.verdicts if verdict.phase != "request"]
    name = "Prewarm" if meta.prewarm else f"Turn {meta.number}"
    return Section(f"{name} of thread {meta.thread or '-'}", [*blocks, _outcome(meta)])


def conversation(turn: CapturedTurn, *, full: bool, width: int | None = None, height: int | None = None) -> Section:
    """The request. Unless `full`, long items are clipped. The oldest are folded away to fit `height` lines."""
    request = turn.request
    if request.opaque is not None:
        return Section("The request cannot be read", [Block("body", rendering.pretty(turn.body)).clipped(*_NEW_ITEM)])
    new_from = _new_from(turn)
    head = _settings(request, full)
    blocks = rendering.item_blocks(request.items, new_from, full=full)
    if not full:
        head = [block.clipped(*_OLD_ITEM) for block in head]
        blocks = [
            block.clipped(*_NEW_ITEM if block.mark and not is_injected(item) else _OLD_ITEM)
            for block, item in zip(blocks, request.items, strict=True)
        ]
    if height is not None:
        head, blocks = ([block.wrapped(width) for block in part] for part in (head, blocks))
        blocks = _folded(blocks, height - sum(block.height for block in head) - 1)
    sizes = (
        f"{counted(len(request.items), 'item')}, {len(request.items) - new_from} new (+), {size_text(len(turn.body))}"
    )
    return Section(f"{_conversation_title(turn)}: {sizes}", head + blocks)


def reply(turn: CapturedTurn) -> Section:
    if not turn.events:
        body = rendering.pretty(turn.response_body)
        return Section("No reply", [Block(f"status {turn.status}", body)] if body else [])
    # Only a denial is known to have kept back the items after the last one that was delivered.
    delivered = turn.meta.delivered_items if turn.meta.outcome == "denied" else None
    title = f"Reply {turn.reply.id}: {counted(len(turn.events), 'event')}"
    return Section(title, rendering.reply_blocks(turn.events, delivered))


def event_counts(turn: CapturedTurn) -> Section:
    counts = Counter(event.type or "unreadable" for event in turn.events)
    return Section("Events", [Block(f"{count} x {kind}") for kind, count in counts.items()])


def client_frame(turn: CapturedTurn) -> Section:
    sent = attrs.evolve(_client_sent(turn), body=rendering.pretty(turn.frame))
    return Section("What the client sent, before rebuilding, plugins and edits", [sent])


def story(turns: Iterable[CapturedTurn]) -> Iterator[Section]:
    """Several turns, each without the start of the history that its thread's last turn has shown."""
    shown: dict[str, CapturedTurn] = {}
    for turn in turns:
        section = conversation(turn, full=True)
        if (last := shown.get(thread_of(turn.meta))) and turn.request.opaque is None:
            compared = TurnDiff.between(last, turn)
            settings = len(section.blocks) - len(turn.request.items)
            known = compared.diff.common_items
            if known == len(last.request.items):  # then come those that read just as the last reply did
                given, repeated = last.reply.items, turn.request.items[known:]
                known += shared_start(map(rendering.item_block, given), map(rendering.item_block, repeated))
            above = [Block(f"{counted(known, 'item')} as above")] if known else []
            blocks = [
                *section.blocks[: settings if compared.fields else 0],
                *above,
                *section.blocks[settings + known :],
            ]
            section = attrs.evolve(section, blocks=blocks)
        shown[thread_of(turn.meta)] = turn
        yield from (journey(turn), section, reply(turn))


def _new_from(turn: CapturedTurn) -> int:
    """The metadata counts the client's items, and a plugin or an edit may have added or removed some."""
    meta, items = turn.meta, turn.request.items
    return len(items) - meta.new_items if len(items) == meta.items else first_unanswered(items)


def _conversation_title(turn: CapturedTurn) -> str:
    meta = turn.meta
    if not meta.complete:
        return "Only a part of the conversation"
    if meta.prewarm:
        return "Kept for the next turn"
    if meta.outcome == "running":
        return "For the model"
    was_refused = meta.outcome in ("denied", "failed", "cancelled") and not turn.reply.id
    return "Not answered by the model" if was_refused else "What the model saw"


def _settings(request: Request, full: bool) -> list[Block]:
    shown = [name for name in request.fields if name not in _NOT_SETTINGS]
    values = [f"{name}={one_line(request.fields[name].decode(errors='replace'), 2000)}" for name in shown]
    blocks = [Block("settings", " ".join(values))]
    if instructions := request.get("instructions"):
        blocks.append(Block("instructions", str(instructions)))
    if tools := request.get("tools"):
        blocks.append(Block("tools", rendering.tools_text(tools, full=full)))
    return blocks


def _folded(blocks: list[Block], height: int) -> list[Block]:
    start, room = len(blocks), height - 1
    while start and (blocks[start - 1].mark or blocks[start - 1].height <= room):
        start -= 1
        room -= blocks[start].height
    return [Block(f"[{counted(start, 'older item')} folded: see the view Codex-full]")] * bool(start) + blocks[start:]


def _client_sent(turn: CapturedTurn) -> Block:
    if turn.meta.socket is None:
        posted = turn if turn.meta.frame is None else attrs.evolve(turn, body=turn.frame)
        return Block(
            f"the client sent a POST of {size_text(len(turn.frame))}", rendering.last_items(posted.request.items)
        )
    block = rendering.frame_block(turn.frame, turn.request.items)
    return Block(f"the client sent {block.title}", block.body).clipped(8, 1000)


def _attempt(number: int, attempt: Attempt) -> Block:
    who = f"account {attempt.account}" if attempt.account else "the client's own login"
    result = f"{attempt.status} {attempt.code}".strip()
    told = "\n".join(filter(None, (attempt.note, attempt.message)))
    return Block(f"attempt {number}, with {who}: {result} after {attempt.seconds:.2f} s", told)


def _verdict(verdict: Verdict) -> Block:
    action = verdict.action if verdict.enforced else f"{verdict.action} (observed only)"
    return Block(f"plugin {verdict.plugin}, on the {verdict.phase.replace('_', ' ')}: {action}", verdict.reason)


def _outcome(meta: TurnMetadata) -> Block:
    title = meta.outcome + (f" ({meta.error_code})" if meta.error_code else "")
    if meta.prewarm:
        return Block(f"{title}: a prewarm only stores its items", meta.error_message)
    if meta.seconds is not None:
        title += f" after {meta.seconds:.2f} s"
    if meta.first_output is not None:
        title += f", with the first output after {meta.first_output:.2f} s"
    return Block(
        title, "\n".join(filter(None, (rendering.usage_text(meta.usage) if meta.usage else "", meta.error_message)))
    )
