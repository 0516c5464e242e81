"""A turn in a few words: what is new in it, and what went otherwise than usual."""

from collections.abc import Sequence

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.threads import MAIN, TITLE, Thread, excerpt
from mitmcodex.protocol.items import Item, action_of, commands_of, first_unanswered, is_typed, result_of, typed_text
from mitmcodex.protocol.text import counted, one_line

WIDTH = 200
_CALL_WITHIN = 64
"""How far before the new items an output's call is looked for. Decoding every item would slow each turn."""
_MOST_READ = 16


def news_of(meta: TurnMetadata, items: Sequence[Item]) -> str:
    """Summarise what is new: the prompt, or else the command with its exit code and last line."""
    if meta.prewarm or not items:
        return ""
    if meta.thread_kind == TITLE:
        return "asks for the thread's title"
    start = new_from(meta, items)
    new = items[start:]
    if not new:
        return "nothing new"
    if new[-1].type == "compaction_trigger":
        return "asks for a compaction"
    if (last := new[-1]).type == "agent_message":
        said = f"message from {last.json().get('author')}: {last.text.partition('Payload:')[2]}"
        return excerpt(said, WIDTH).rstrip(": ")
    if prompt := next(filter(is_typed, reversed(new)), None):
        return excerpt(typed_text(prompt), WIDTH) or "a message with no text"
    if outputs := [item for item in new if item.is_tool_output]:
        return _outputs(outputs, items[max(0, start - _CALL_WITHIN) :])
    return excerpt(f"{last.role or last.type}: {last.text}", WIDTH).rstrip(": ")


def new_from(meta: TurnMetadata, items: Sequence[Item]) -> int:
    """Return the index of the first new item, also where a plugin or an edit has added or removed items."""
    unanswered = first_unanswered(items)
    return max(unanswered, len(items) - meta.new_items) if len(items) == meta.items else unanswered


def notes_on(meta: TurnMetadata, is_resent: bool) -> list[str]:
    """List what went otherwise than usual, such as `denied` or `edited`."""
    notes = {
        "copy" if meta.copied else "resent": is_resent,
        meta.outcome: meta.outcome != "completed",
        "edited": meta.edited,
        "rewritten": bool(meta.rewrites),
        f"moved to account {meta.account}": meta.has_moved,
    }
    return [note for note, applies in notes.items() if applies]


def thread_label(thread: Thread, width: int) -> str:
    """Label a thread with its kind and name. A main thread gets only its name."""
    kind = "" if thread.kind == MAIN else thread.kind
    return one_line(kind if thread.kind == TITLE else ": ".join(filter(None, (kind, thread.name))), width)


def short_thread(thread: str) -> str:
    """Return the end of a thread's id, since Codex's ids all start with the time."""
    return one_line(thread[-8:], 8) or "-"


def comment(meta: TurnMetadata, news: str, notes: Sequence[str]) -> str:
    """Build a turn flow's comment. A list cuts off its end, so what only filters need comes last."""
    usage = meta.usage if not meta.prewarm else None
    front = [
        f"{short_thread(meta.thread)} {thread_label(meta.named_thread, 26)}".strip(),
        "prewarm" if meta.prewarm else f"turn {meta.number}",
        ", ".join(notes),
        one_line(news, 40 if notes else 56),
        f"{usage.input:,} tokens in, {usage.output:,} out, {usage.cached:,} cached" if usage else "",
    ]
    return " | ".join(filter(None, [*front, meta.models, meta.accounts, f"thread {meta.thread or '-'}", meta.ending]))


def tags(meta: TurnMetadata, notes: Sequence[str]) -> list[str]:
    """Return what happened to a turn, with no captured text, for filters that must be exact."""
    accounts = dict.fromkeys(f"account {attempt.account}" for attempt in meta.attempts if attempt.account)
    return ["prewarm" if meta.prewarm else f"turn {meta.number}", *notes, *accounts]


def _outputs(outputs: Sequence[Item], recent: Sequence[Item]) -> str:
    results = [(output, result_of(output)) for output in outputs[-_MOST_READ:]]
    failed = (pair for pair in results if pair[1].exit_code or pair[1].state == "failed")
    output, result = next(failed, results[-1])
    call = next((item for item in reversed(recent) if item.call_id == output.call_id and item.is_tool_call), None)
    told = "$ " if call and commands_of(call) else ""
    told += excerpt(action_of(call) if call else output.name or "a tool", 26)
    told += f" ({result.status})" if result.status else ""
    told += f" and {counted(len(outputs) - 1, 'other')}" if outputs[1:] else ""
    last_line = result.body.rstrip().rpartition("\n")[2]
    return f"{told}: {excerpt(last_line, WIDTH // 2)}" if last_line else told
