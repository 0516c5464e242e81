"""A turn in a few words: what is new in it, and what went otherwise than usual."""

from collections.abc import Sequence

from mitmcodex.actions.action import Action
from mitmcodex.actions.labels import label_of
from mitmcodex.actions.outputs import body_of
from mitmcodex.actions.tracker import answered_from
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.threads import MAIN, TITLE, Thread, excerpt
from mitmcodex.protocol.items import Item, first_unanswered, is_typed, typed_text
from mitmcodex.protocol.text import counted, one_line

WIDTH = 200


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
        return _outputs(outputs[-1], answered_from(items, start))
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


def _outputs(last: Item, actions: Sequence[Action]) -> str:
    """Tell of the first action that failed, or else of the last."""
    action = next((action for action in actions if action.status == "failed"), actions[-1] if actions else None)
    told = f"{'$ ' * (action.kind == 'command')}{excerpt(label_of([action]), 26)} ({action.ending})" if action else ""
    told += f" and {counted(len(actions) - 1, 'other')}" if actions[1:] else ""
    last_line = ((action and action.output) or body_of(last)).rstrip().rpartition("\n")[2]
    return ": ".join(filter(None, (told or last.name or "a tool", excerpt(last_line, WIDTH // 2))))
