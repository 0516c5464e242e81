"""A turn as a page to read, for the content views, `show` and the Markdown export."""

from collections import Counter
from collections.abc import Iterable, Iterator

import attrs

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import MAIN
from mitmcodex.conversation.sameness import shared_start
from mitmcodex.conversation.turn import Attempt, Verdict
from mitmcodex.display import news, rendering
from mitmcodex.display.diff_page import TurnDiff
from mitmcodex.display.endings import new_from
from mitmcodex.display.layout import Block, Section
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol.items import Item, is_injected, is_typed
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import counted, one_line, size_text

_NOT_SETTINGS = frozenset(
    {"instructions", "tools", "client_metadata", "stream", "store", "include", "prompt_cache_key"}
)
_OLD_ITEM, _NEW_ITEM = (4, 400), (40, 4000)
"""The lines and characters that a brief page has for each."""
_OUTPUT_LINES = 16
"""So that the end of a new tool output, and the answer to it, are on the first screen."""
_ALL_NEW_LINES = 120
_WORTH_FOLDING = 120


def whole_page(turn: CapturedTurn, *, full: bool, number: int | None = None) -> list[Section]:
    """Lay a turn out for `show`. `number` is its number in its capture, which a UI's flow lacks."""
    return [journey(turn, number), conversation(turn), reply(turn)] if full else brief_page(turn, number=number)


def brief_page(
    turn: CapturedTurn, width: int | None = None, height: int | None = None, number: int | None = None
) -> list[Section]:
    """Lay out the new items, the answer, the journey and the history, whose oldest items fold to fit `height`."""
    request, way, answer = turn.request, journey(turn, number), reply(turn)
    if request.opaque is not None:
        return [way, conversation(turn), answer]
    items, start = request.items, new_from(turn.meta, request.items)
    pairs = list(zip(rendering.item_blocks(items, start), items, strict=True))
    new = _clipped_news([(block, item) for block, item in pairs[start:] if not is_injected(item)])
    asked = next((block for block, item in reversed(pairs) if is_typed(item)), None)
    if asked and not asked.mark:
        new.insert(0, attrs.evolve(asked, title=f"{asked.title}, the question").clipped(*_OLD_ITEM))
    answered = [block.clipped(*_NEW_ITEM) for block in rendering.without_sealed(answer.blocks)]
    page = [
        Section(way.title, [*_notes(turn), *new]),
        Section("Answer", [*answered, way.blocks[-1]] if turn.events else way.blocks[-1:]),
        Section("On its way", way.blocks[:-1]),
    ]
    head = [
        _folded(block) if block.title != "settings" else block.clipped(*_OLD_ITEM)
        for block in _settings(request, False)
    ]
    history = [
        _folded(block)
        if is_injected(item)
        else Block(f"{block.title} [above]", mark="+")
        if block.mark
        else block.clipped(*_OLD_ITEM)
        for block, item in pairs
    ]
    if height is not None:
        room = height - sum(len(block.lines(width)) for block in (*head, *(b for s in page for b in s.blocks)))
        history = _fitted(history, width, room - 2 * len(page) - 1)
    return [*page, Section(_conversation_title(turn), head + history)]


def title(turn: CapturedTurn, number: int | None = None) -> str:
    meta = turn.meta
    name = "prewarm" if meta.prewarm else f"turn {meta.number}"
    name = f"{'copy' if meta.copied else 'resend'} of {name}" if turn.resent else name
    name = name.capitalize() if number is None else f"#{number}, {name}"
    if not meta.thread_name:
        return f"{name} of thread {meta.thread or '-'}"
    kind = "" if meta.thread_kind in ("", MAIN) else f"the {meta.thread_kind} "
    return f'{name} of {kind}"{meta.thread_name}"'


def journey(turn: CapturedTurn, number: int | None = None) -> Section:
    """List what happened to the turn on its way, in order."""
    meta = turn.meta
    family = attrs.evolve(meta.named_thread, name="").described
    blocks = [Block(f"thread {meta.thread or '-'}" + f" ({family})" * bool(family))]
    if meta.copied:
        blocks.append(Block("you duplicated the turn. This is its first answer, and nothing was sent"))
    elif turn.resent:
        blocks.append(Block("you sent the turn again. No client saw this answer, and no tool was run"))
    else:
        sent = _client_sent(turn)
        was_changed = meta.edited or meta.rewrites
        blocks.append(Block(sent.title) if was_changed else sent)  # what was taken out must not come back in an export
    blocks += [_verdict(verdict) for verdict in meta.verdicts if verdict.phase == "request"]
    if meta.held:
        blocks.append(Block(f"held for {meta.held:.2f} s, which no other time includes"))
    if meta.edited:
        blocks.append(Block("edited in mitmproxy, by you or by an addon"))
    if meta.moved_from:
        blocks.append(Block(f"the thread's previous turn had the account {meta.moved_from}"))
    blocks += [_attempt(count, attempt) for count, attempt in enumerate(meta.attempts, 1)]
    if meta.answered_by:
        blocks.append(Block(f"asked for {meta.model}, and answered by {meta.answered_by}"))
    blocks += [_verdict(verdict) for verdict in meta.verdicts if verdict.phase != "request"]
    return Section(title(turn, number), [*blocks, _outcome(meta)])


def conversation(turn: CapturedTurn) -> Section:
    """Lay out the whole request, with nothing clipped."""
    request = turn.request
    if request.opaque is not None:
        return Section("The request cannot be read", [Block("body", rendering.pretty(turn.body)).clipped(*_NEW_ITEM)])
    blocks = rendering.item_blocks(request.items, new_from(turn.meta, request.items), full=True)
    return Section(_conversation_title(turn), _settings(request, full=True) + blocks)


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
    """Lay out several turns, each without the history that its thread's last turn has shown."""
    shown: dict[str, CapturedTurn] = {}
    for turn in turns:
        section = conversation(turn)
        if (last := shown.get(thread_of(turn.meta))) and turn.request.opaque is None:
            compared = TurnDiff.between(last, turn)
            settings = len(section.blocks) - len(turn.request.items)
            known = compared.diff.common_items
            if known == len(last.request.items):  # then come those that read just as the last reply did
                answered, repeated = last.reply.items, turn.request.items[known:]
                known += shared_start(map(rendering.item_block, answered), map(rendering.item_block, repeated))
            above = [Block(f"{counted(known, 'item')} as above")] if known else []
            blocks = [
                *section.blocks[: settings if compared.fields else 0],
                *above,
                *section.blocks[settings + known :],
            ]
            section = attrs.evolve(section, blocks=blocks)
        shown[thread_of(turn.meta)] = turn
        yield from (journey(turn), section, reply(turn))


def _clipped_news(new: list[tuple[Block, Item]]) -> list[Block]:
    share = max(6, _ALL_NEW_LINES // max(1, len(new)))
    heights = (min(share, _OUTPUT_LINES if item.is_tool_output else _NEW_ITEM[0]) for _, item in new)
    return [block.clipped(lines, lines * 100) for (block, _), lines in zip(new, heights, strict=True)]


def _notes(turn: CapturedTurn) -> list[Block]:
    notes = [note for note in news.notes_on(turn.meta, is_resent=False) if note != "running"]
    return [Block(", ".join(notes), mark="!")] if notes else []


def _conversation_title(turn: CapturedTurn) -> str:
    items = turn.request.items
    new = len(items) - new_from(turn.meta, items)
    return f"{_fate(turn)}: {counted(len(items), 'item')}, {new} new (+), {size_text(turn.body_size)}"


def _fate(turn: CapturedTurn) -> str:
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


def _folded(block: Block) -> Block:
    if len(block.body) <= _WORTH_FOLDING and "\n" not in block.body:
        return block
    size = counted(block.body.count(",") + 1, "tool") if block.title.endswith("tools") else size_text(len(block.body))
    return Block(f"{block.title} [{size}, folded]", mark=block.mark)


def _fitted(blocks: list[Block], width: int | None, height: int) -> list[Block]:
    start, room = len(blocks), height - 1
    while start and (room := room - len(blocks[start - 1].lines(width))) >= 0:
        start -= 1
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
