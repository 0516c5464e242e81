"""A turn in a few words: what is new in it, and what went otherwise than usual."""

from collections.abc import Sequence

import attrs

from mitmcodex.actions.action import Action
from mitmcodex.actions.labels import label_of
from mitmcodex.actions.outputs import body_of
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.threads import MAIN, TITLE, Thread, excerpt
from mitmcodex.display.endings import Endings, new_from
from mitmcodex.protocol.items import Item, is_typed, typed_text
from mitmcodex.protocol.text import counted, one_line

WIDTH = 200
ACTION_FAILED = "action failed"
NOTHING_SENT = "nothing was sent"
"""In the message of a turn that the proxy refused after an edit, or on a resend."""
_SEARCHED = 2000
_MOST_FAILURES = 10


@attrs.frozen
class News:
    text: str = ""
    """The prompt, or else the action with its ending and last line."""
    action: str = ""
    """Only the action and its ending."""
    whole: str = ""
    """For filters: the prompt and the failed or last actions, with less cut off."""
    has_failure: bool = False

    @classmethod
    def of(cls, meta: TurnMetadata, items: Sequence[Item], endings: Endings | None = None) -> "News":
        if meta.prewarm or not items:
            return cls()
        if meta.thread_kind == TITLE:
            return cls("asks for the thread's title")
        endings, new = endings or Endings.of(meta, items), items[new_from(meta, items) :]
        said, outputs = _said(new), [item for item in new if item.is_tool_output]
        failed = [action for action in endings.answered if action.status == "failed"]
        shown = failed[:_MOST_FAILURES] or (endings.answered[-1:] if said is None else [])
        answered = _first_of(endings.answered, shown[0], shown[0].ending) if shown else ""
        denied = _first_of(endings.denied, endings.denied[0], "denied") if endings.denied else ""
        if said is None and outputs:
            printed = (shown[0].output if shown else "") or body_of(outputs[-1])
            last_line = excerpt(printed.rstrip().rpartition("\n")[2], WIDTH // 2)
            text = searched = _joined([answered or outputs[-1].name or "a tool", last_line], ": ")
        else:
            said = f"{new[-1].role or new[-1].type}: {new[-1].text}" if said is None else said
            text, searched = _joined([answered, excerpt(said, WIDTH).rstrip(": ")]), excerpt(said, _SEARCHED)
        commands = (excerpt(label_of([action]), WIDTH) for action in (*shown, *endings.denied[:_MOST_FAILURES]))
        text, action = _joined([denied, text]), _joined([denied, answered])
        whole = _joined([searched.rstrip(": "), *(command for command in commands if command not in action)])
        return cls(text, action, whole, endings.has_failure)


def notes_on(meta: TurnMetadata, is_resent: bool, *, has_failure: bool = False) -> list[str]:
    """List what went otherwise than usual, such as `denied` or `edited`."""
    notes = {
        "copy" if meta.copied else "resent": is_resent,
        meta.outcome: meta.outcome != "completed",
        ACTION_FAILED: has_failure,
        "edited": meta.edited,
        "not sent": not meta.attempts and NOTHING_SENT in meta.error_message,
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


def comment(meta: TurnMetadata, news: News, notes: Sequence[str]) -> str:
    """Build a turn flow's comment. A list cuts off its end, so what only filters need comes last."""
    usage = meta.usage if not meta.prewarm else None
    front = [
        f"{short_thread(meta.thread)} {thread_label(meta.named_thread, 26)}".strip(),
        "prewarm" if meta.prewarm else f"turn {meta.number}",
        ", ".join(notes),
        (shown := one_line(news.text, 40 if notes else 56)),
        f"{usage.input:,} tokens in, {usage.output:,} out, {usage.cached:,} cached" if usage else "",
    ]
    cut_off = [text for text in dict.fromkeys([news.action, news.whole]) if text not in shown]
    back = [meta.models, meta.accounts, *cut_off, f"thread {meta.thread or '-'}", meta.ending]
    return " | ".join(filter(None, [*front, *back]))


def tags(meta: TurnMetadata, notes: Sequence[str]) -> list[str]:
    """Return what happened to a turn, with no captured text, for filters that must be exact."""
    accounts = dict.fromkeys(f"account {attempt.account}" for attempt in meta.attempts if attempt.account)
    return ["prewarm" if meta.prewarm else f"turn {meta.number}", *notes, *accounts]


def _said(new: Sequence[Item]) -> str | None:
    """Return the prompt or the request among the new items, or None if they have none."""
    if not new:
        return "nothing new"
    if (last := new[-1]).type == "compaction_trigger":
        return "asks for a compaction"
    if last.type == "agent_message":
        return f"message from {last.json().get('author')}: {last.text.partition('Payload:')[2]}"
    if prompt := next(filter(is_typed, reversed(new)), None):
        return typed_text(prompt).strip() or "a message with no text"
    return None


def _joined(parts: Sequence[str], separator: str = "; ") -> str:
    return separator.join(filter(None, parts))


def _first_of(actions: Sequence[Action], first: Action, ending: str) -> str:
    told = f"{'$ ' * (first.kind == 'command')}{excerpt(label_of([first]), 26)} ({ending})"
    return told + (f" and {counted(len(actions) - 1, 'other')}" if actions[1:] else "")
