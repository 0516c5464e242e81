"""Two runs compared as a cassette would match them: where they part, and what differs from there on."""

import difflib
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, Self

import attrs

from mitmcodex.conversation.reply import Usage
from mitmcodex.display.diff import changed_lines
from mitmcodex.display.layout import Block, Section
from mitmcodex.playback.cassette import Cassette, Step
from mitmcodex.playback.matching import Matcher
from mitmcodex.protocol.items import COMPACTIONS, Item
from mitmcodex.protocol.text import counted
from mitmcodex.secrets.patterns import masked
from mitmcodex.secrets.restoring import originals

_MARKS = {"added": "+", "removed": "-", "changed": "~"}
_KINDS = {"user": "prompt", "assistant": "answer", "developer": "instructions", "system": "instructions"}
_DETAIL_LINES = 20


@attrs.frozen
class _Entry:
    number: int
    what: str
    text: str


@attrs.frozen
class _Run:
    entries: list[_Entry]
    turns: int
    usage: Usage | None

    @classmethod
    def of(cls, cassette: Cassette) -> Self:
        entries, seen, models = [], set[Item](), dict[str, str]()
        for _, step in cassette.renumbered():
            if step.meta.kind == "turn":
                if models.get(step.meta.thread) != step.meta.model:
                    models[step.meta.thread] = step.meta.model
                    entries.append(_Entry(step.number, "model", step.meta.model))
                entries += _entries(step, seen)
        answered = [step.meta for step in cassette.turns if step.meta.outcome == "completed"]
        total = Counter[str]()
        for step in cassette.turns:
            total.update(attrs.asdict(step.meta.usage or Usage()))
        is_counted = bool(answered) and all(meta.usage and meta.usage.input for meta in answered)
        return cls(entries, len(cassette.turns), Usage(**total) if is_counted else None)


@attrs.frozen
class RunDiff:
    old: _Run
    new: _Run
    changes: list[dict[str, Any]]

    @classmethod
    def between(cls, before: Cassette, after: Cassette) -> Self:
        old, new = _Run.of(before), _Run.of(after)
        return cls(old, new, [_change(*pair) for pair in _differing(old.entries, new.entries)])

    def as_json(self) -> dict[str, Any]:
        sides = {"old": self.old, "new": self.new}
        return {
            "parts_at": {side: self.changes[0][side] for side in sides} if self.changes else None,
            "changes": self.changes,
            "turns": {side: run.turns for side, run in sides.items()},
            "usage": {side: run.usage and attrs.asdict(run.usage) for side, run in sides.items()},
        }

    def page(self, title: str) -> list[Section]:
        found = ["The prompts, calls, outputs and answers are the same."]
        if self.changes:
            first = self.changes[0]
            found = [f"They part at {_place(first)}: {first['what']}, {first['kind']}."]
        found.append(f"Turns: {_shift(self.old.turns, self.new.turns)}.")
        if self.old.usage and self.new.usage:
            old, new = self.old.usage.as_stored(), attrs.asdict(self.new.usage)
            found.append(f"Tokens: {', '.join(f'{name} {_shift(old[name], new[name])}' for name in old)}.")
        else:
            found.append("Tokens are not compared, since one of the two has no counts. A cassette keeps none.")
        blocks = [Block(f"{_place(c)}: {c['what']}", c["detail"], _MARKS[c["kind"]]) for c in self.changes]
        heading = f"{counted(len(blocks), 'change')}: + added, - removed, ~ changed" if blocks else "No changes"
        return [Section(title, list(map(Block, found))), Section(heading, blocks)]


def _entries(step: Step, seen: set[Item]) -> Iterator[_Entry]:
    """Yield a step's entries. A history that is sent again, as to a subagent, counts only the first time."""
    is_repeat = not step.keep and any(item in seen for item in step.adds if item.is_from_model)
    items = [item for item in step.adds if not (is_repeat and item in seen)] + [*step.output, *step.unfinished]
    seen.update(items)
    for entry in Matcher().key(attrs.evolve(step.shell, items=tuple(items))).entries:
        label, _, text = entry.partition(": ")
        if label != "output format" or not step.keep:
            yield _Entry(step.number, _KINDS.get(label, label), "(sealed)" if label in COMPACTIONS else text)
    if step.meta.outcome != "completed":
        yield _Entry(step.number, "outcome", f"{step.meta.outcome} {step.meta.error_code}".strip())


def _differing(old: list[_Entry], new: list[_Entry]) -> Iterator[tuple[_Entry | None, _Entry | None]]:
    old_texts, new_texts = ([(entry.what, entry.text) for entry in side] for side in (old, new))
    for action, *ends in difflib.SequenceMatcher(None, old_texts, new_texts).get_opcodes():
        removed, added = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
        if action == "equal":
            continue
        old_kinds, new_kinds = ([entry.what for entry in side] for side in (removed, added))
        for pairs, *ends in difflib.SequenceMatcher(None, old_kinds, new_kinds, autojunk=False).get_opcodes():
            before, after = removed[ends[0] : ends[1]], added[ends[2] : ends[3]]
            if pairs == "equal":
                yield from (pair for pair in zip(before, after, strict=True) if not _is_same(*pair))
            else:
                yield from (*zip_longest(before, ()), *zip_longest((), after))


def _is_same(old: _Entry, new: _Entry) -> bool:
    """Whether two entries are equal, though either may have fakes in place of secrets."""
    return any(originals([one.text], [other.text]) is not None for one, other in ((old, new), (new, old)))


def _change(old: _Entry | None, new: _Entry | None) -> dict[str, Any]:
    either = new or old
    assert either
    if old and new:
        lines = changed_lines(masked(old.text), masked(new.text), _DETAIL_LINES, context=1)
        detail = "\n".join(lines) or "(a secret differs)"
    else:
        detail = Block("", masked(either.text)).clipped(6, 600).body
    kind = "changed" if old and new else "added" if new else "removed"
    return {"kind": kind, "what": either.what, "old": old and old.number, "new": new and new.number, "detail": detail}


def _place(change: dict[str, Any]) -> str:
    if change["old"] == change["new"]:
        return f"#{change['old']}"
    return ", ".join(f"{side} #{change[side]}" for side in ("old", "new") if change[side])


def _shift(old: int, new: int) -> str:
    return f"{old:,}" if old == new else f"{old:,} -> {new:,} ({new - old:+,})"
