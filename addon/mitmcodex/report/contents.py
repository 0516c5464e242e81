"""The data that the page draws. It grows with the conversations: a turn names what it keeps of the one before."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.conversation.request_parts import Part
from mitmcodex.conversation.token_estimates import kept_items
from mitmcodex.display import rendering
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.lint.findings import lint
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import printable, size_text
from mitmcodex.report.items import ItemTable, runs
from mitmcodex.usage.entry import UNKNOWN, Entry
from mitmcodex.usage.ledger import Ledger, Step
from mitmcodex.usage.totals import KEYS, Row, Totals, quota_texts

MAX_TEXT = 200 * MB
"""A browser refuses a string of 512 MB, and takes long over one of half that."""
_TOP = 8
_THREADS = 64
_CHANGES = 12


class TooLarge(Exception):
    def __init__(self) -> None:
        super().__init__(f"The page would hold more than the limit of {size_text(MAX_TEXT)} of text and images")


@attrs.frozen
class _Previous:
    index: int
    turn: CapturedTurn
    seen: list[int]
    fields: list[int]


@attrs.define(repr=False)
class Contents:
    ledger: Ledger
    table: ItemTable
    turns: list[Row] = attrs.field(factory=list)
    _files: list[str] = attrs.field(factory=list)
    _indexes: dict[int, int] = attrs.field(factory=dict)
    """Of each turn, by the `id` of its entry."""
    _previous: LRUCache[str, _Previous] = attrs.field(factory=lambda: LRUCache(_THREADS))

    def take(self, file: str, turns: Iterable[CapturedTurn]) -> None:
        """Raises `TooLarge`."""
        self._files.append(file)
        by_row: dict[int, Row] = {}

        def passing() -> Iterator[CapturedTurn]:
            for step in self.ledger.take(file, turns):
                if step.is_included:
                    by_row[step.entry.row] = self._add(step)
                if not step.turn.from_rollout:  # what Codex sent is not known, so there is nothing to check
                    yield step.turn

        for finding in lint(passing()):
            by_row.get(finding.n, {}).setdefault("findings", []).append(f"{finding.kind}: {finding.message}")

    def data(self) -> Row:
        self.ledger.close()
        totals = Totals(self.ledger)
        overall = totals.overall(_TOP, self._place)
        tables = {key: totals.by(key) for key in KEYS}
        apart = [thread for row in tables["thread"] for thread in row["threads"]]
        for row in (overall, *apart, *(row for rows in tables.values() for row in rows)):
            row["quota"] = [["" if account == UNKNOWN else account, text] for account, text in quota_texts(row)]
        facts = {"files": self._files, "overall": overall, "by": tables, "turns": self.turns}
        return {
            **jsontext.map_strings(facts, lambda text, key: printable(text)),
            "notes": totals.notes(),
            "items": self.table.items,
            "texts": list(self.table.texts),
        }

    def _place(self, entry: Entry) -> Row:
        return {"index": self._indexes[id(entry)]}

    def _add(self, step: Step) -> Row:
        turn, entry, meta = step.turn, step.entry, step.turn.meta
        self._indexes[id(entry)] = len(self.turns)
        tried = [f"{each.account or 'own login'}: {each.status} {each.code}".strip() for each in meta.attempts]
        row = {
            "file": len(self._files) - 1,
            "row": entry.row,
            "thread": entry.thread,
            "number": entry.number,
            "at": round(entry.at, 2),
            "seconds": round(entry.seconds, 2),
            "model": meta.model,
            "account": meta.account,
            "usage": entry.usage and attrs.astuple(entry.usage),
            "cost": entry.cost and round(entry.cost, 5),
            **self._request(step),
            "reply": [self.table.index(item) for item in turn.reply.items],
            "withheld": len(turn.reply.items) - meta.delivered_items,
            "outcome": meta.outcome != "completed" and meta.outcome,
            "error": meta.error_message,
            "tried": tried if tried[1:] else [],
            "verdicts": [attrs.asdict(verdict) for verdict in meta.verdicts if verdict.action != "allow"],
            "miss": step.miss and {"cause": step.miss.cause, "detail": step.miss.detail, "lost": step.miss.lost},
            "compacted": step.compacted,
            "moved": step.moved,
            "edited": meta.edited,
            "resent": turn.resent,
            "partial": not meta.complete,
        }
        if meta.outcome != "completed":
            begun = rendering.reply_blocks(turn.events)[len(turn.reply.items) :]
            row["unfinished"] = "\n".join(block.body for block in begun).strip()
        if self.table.size > MAX_TEXT:
            raise TooLarge
        self.turns.append({key: value for key, value in row.items() if value})
        return self.turns[-1]

    def _request(self, step: Step) -> Row:
        turn, request = step.turn, step.turn.request
        own = self._previous.get(step.entry.thread) if turn.meta.complete else None
        before = own or (self._previous.get(turn.meta.parent_thread) if turn.meta.parent_thread else None)
        items, old = request.items, before.turn.request.items if before else ()
        kept = kept_items(old, items)
        added = [self.table.index(item) for item in items[kept:]]
        seen = (before.seen[:kept] if before else []) + added
        changed = _changed_fields(before.turn, turn) if before else {"instructions", "tools"}
        fields = before.fields if before and not changed & {"instructions", "tools"} else self._fields(turn)
        if step.window:
            self._note_sizes(step.window.parts, kept, seen)
        if can_be_previous(turn):
            self._previous[step.entry.thread] = _Previous(len(self.turns), turn, seen, fields)
        row: Row = {"keep": kept, "adds": runs(added), "fields": fields}
        if before:
            row["after"] = before.index + 1
            if changed or kept < len(old):
                row |= _changes(TurnDiff.between(before.turn, turn))
        return row

    def _fields(self, turn: CapturedTurn) -> list[int]:
        request = turn.request
        texts = {
            "instructions": jsontext.as_text(request.get("instructions")),
            "tools": rendering.tools_text(request.get("tools"), full=True),
        }
        return [self.table.field(name, text) for name, text in texts.items() if text]

    def _note_sizes(self, parts: list[Part], start: int, seen: list[int]) -> None:
        """An item shows the size that it came with."""
        tokens, guessed = Counter[int](), set()
        for part in reversed(parts):
            if part.place < start:
                break
            tokens[part.place] += part.tokens
            guessed |= set() if part.measured else {part.place}
        for place, size in tokens.items():
            if "tokens" not in (item := self.table.items[seen[place]]):
                item.update({"tokens": size} | ({} if place in guessed else {"measured": 1}))


def _changed_fields(before: CapturedTurn, after: CapturedTurn) -> set[str]:
    old, new = before.request.fields, after.request.fields
    return {name for name in {*old, *new} if old.get(name) != new.get(name)} - {"client_metadata"}


def _changes(compared: TurnDiff) -> dict[str, Any]:
    """The page lists added and removed items by itself."""
    listed = [{"title": f"field {each['field']}", "detail": each["detail"]} for each in compared.fields]
    if any(change.kind in ("changed", "moved") for change in compared.diff.items):
        edits = (each for each in compared.items if each["kind"] in ("changed", "moved"))
        listed += [each | {"title": f"item {each['after']}, {each['title']}"} for each in edits]
    return {"changes": listed[:_CHANGES], "broke": compared.diff.broke_at}
