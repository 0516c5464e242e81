"""The data that the page draws. It grows with the conversations: a turn names what it keeps of the one before."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import excerpt
from mitmcodex.conversation.request_parts import TOOL_OUTPUT, Part
from mitmcodex.conversation.sameness import kept_items, same_json
from mitmcodex.display import rendering
from mitmcodex.display.diff_page import TurnDiff, can_be_previous
from mitmcodex.lint.findings import lint
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, is_typed, typed_text
from mitmcodex.protocol.limits import MB
from mitmcodex.protocol.text import one_line, size_text
from mitmcodex.report.deeds import DeedTable
from mitmcodex.report.items import ItemTable, plain, runs
from mitmcodex.report.period import LEFT_OUT, Period
from mitmcodex.usage.entry import Spot
from mitmcodex.usage.learning import Learner, Learnt
from mitmcodex.usage.ledger import Entered, Ledger
from mitmcodex.usage.totals import KEYS, Row, Totals, quota_texts

MAX_TEXT = 200 * MB
"""A browser refuses a string of 512 MB, and takes long over one of half that."""
_TOP = 8
_THREADS = 64
_CHANGES = 12
_SINCE_NOTE = "What was said before --since is left out, though later turns paid for it."


class PageTooLarge(Exception):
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
    _deeds: DeedTable = attrs.Factory(lambda self: DeedTable(self.table), takes_self=True)
    _files: list[str] = attrs.field(factory=list)
    _indexes: dict[Spot, int] = attrs.field(factory=dict)
    _previous: LRUCache[str, _Previous] = attrs.field(factory=lambda: LRUCache(_THREADS))
    _period: Period = attrs.field(factory=Period)
    _prompts: dict[str, str] = attrs.field(factory=dict)
    """The first of the period, in each thread that began before it."""
    _shown_names: set[str] = attrs.field(factory=set)
    """Of the commands whose output is on the page."""

    def take(self, file: str, turns: Iterable[CapturedTurn]) -> None:
        """Add a capture's turns, with their actions and lint findings. Raises `PageTooLarge`."""
        self._files.append(file)
        self.ledger.start_file(file)
        by_number: dict[int, Row] = {}
        span = self.ledger.span

        def passing() -> Iterator[CapturedTurn]:
            for learnt in Learner().take(turns):
                turn, facts, entered = learnt.turn, learnt.facts, self.ledger.add(learnt.facts)
                if span.since and not facts.prewarm:
                    self._period.take(facts.thread, turn, facts.at >= span.since)
                if entered:
                    by_number[facts.number] = self._add(learnt, entered)
                if facts.at < span.until:
                    self._deeds.take(facts.number, facts.thread, turn)
                if not turn.from_rollout:  # what Codex sent is not known, so there is nothing to check
                    yield turn

        for finding in lint(passing()):
            row = by_number.get(finding.n, {})
            may_quote_earlier = row.get("thread", "") in self._period.older_threads
            row.setdefault("findings", []).append(finding.kind + f": {finding.message}" * (not may_quote_earlier))
        self._deeds.end_capture()
        if self.table.size > MAX_TEXT:
            raise PageTooLarge

    def data(self) -> Row:
        tally = self.ledger.close()
        threads, older = tally.threads, self._period.older_threads
        for key in older & threads.keys():  # a name is the first prompt, or a title made from it
            threads[key] = attrs.evolve(threads[key], name=self._prompts.get(key, ""))
        totals = Totals([tally])
        overall = totals.overall(_TOP, self._place)
        for row in overall["costliest"] if older else ():
            if row["kind"] == TOOL_OUTPUT and row["largest"] not in self._shown_names:
                row |= {"name": LEFT_OUT, "largest": LEFT_OUT, "command": ""}
        tables = {key: totals.by(key) for key in KEYS}
        apart = [thread for row in tables["thread"] for thread in row["threads"]]
        for row in (overall, *apart, *(row for rows in tables.values() for row in rows)):
            row["quota"] = list(quota_texts(row["quota"]))
        overall["quota_elsewhere"] = "; ".join(quota_texts(overall["quota_elsewhere"]))
        facts = {"files": self._files, "overall": overall, "by": tables, "turns": self.turns}
        return {
            **jsontext.map_strings(facts, lambda text, key: plain(text)),
            **self._deeds.data(),
            "notes": totals.notes() + [_SINCE_NOTE] * bool(older),
            "items": self.table.items,
            "texts": list(self.table.texts),
        }

    def _place(self, spot: Spot) -> Row:
        return {"index": self._indexes[spot]}

    def _add(self, learnt: Learnt, entered: Entered) -> Row:
        turn, facts, meta, entry, step = learnt.turn, learnt.facts, learnt.turn.meta, entered.entry, entered.step
        self._indexes[entry.spot] = len(self.turns)
        tried = [f"{each.account or 'own login'}: {each.status} {each.code}".strip() for each in meta.attempts]
        row = {
            "file": len(self._files) - 1,
            "row": facts.number,
            "thread": facts.thread,
            "number": facts.turn,
            "at": round(facts.at, 2),
            "seconds": round(facts.seconds, 2),
            "model": meta.model,
            "account": meta.account,
            "tier": facts.tier,
            "usage": entry.usage and attrs.astuple(entry.usage),
            "cost": entry.cost and round(entry.cost, 5),
            **self._request(learnt),
            "reply": [self._shown_index(facts.thread, item, is_reply=True) for item in turn.reply.items],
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
            raise PageTooLarge
        self.turns.append({key: value for key, value in row.items() if value})
        return self.turns[-1]

    def _request(self, learnt: Learnt) -> Row:
        turn, request, thread = learnt.turn, learnt.turn.request, learnt.facts.thread
        own = self._previous.get(thread) if turn.meta.complete else None
        before = own or (self._previous.get(turn.meta.parent_thread) if turn.meta.parent_thread else None)
        items, old = request.items, before.turn.request.items if before else ()
        kept = kept_items(old, items)
        is_older = thread in self._period.older_threads
        added = [self._index(thread, item) for item in items[kept:]]
        seen = (before.seen[:kept] if before else []) + added
        changed = _changed_fields(before.turn, turn) if before else {"instructions", "tools"}
        fields = before.fields if before and not changed & {"instructions", "tools"} else self._fields(turn)
        if learnt.window:
            self._note_sizes(parts := learnt.window.sent_parts, kept, seen)
            new_parts = itertools.takewhile(lambda part: part.place >= kept, reversed(parts))
            shown = (part for part in new_parts if self._period.shows(thread, items[part.place]))
            self._shown_names.update(one_line(part.name, 200) for part in shown)
        if can_be_previous(turn):
            self._previous[thread] = _Previous(len(self.turns), turn, seen, fields)
        row: Row = {"keep": kept, "adds": runs(added), "fields": fields}
        if before:
            row["after"] = before.index + 1
            if changed or kept < len(old):
                row |= _changes(TurnDiff.between(before.turn, turn), quotes_items=not is_older)
        return row

    def _index(self, thread: str, item: Item) -> int:
        if not self._period.shows(thread, item):
            return self.table.left_out(LEFT_OUT)
        if thread in self._period.older_threads and thread not in self._prompts and is_typed(item):
            self._prompts[thread] = excerpt(typed_text(item), 60)
        return self._shown_index(thread, item, is_reply=False)

    def _shown_index(self, thread: str, item: Item, *, is_reply: bool) -> int:
        index = self.table.index(item)
        if item.is_tool_call:
            self._deeds.note_call(thread, item.call_id, (len(self.turns), index), is_asked_now=is_reply)
        return index

    def _fields(self, turn: CapturedTurn) -> list[int]:
        request = turn.request
        texts = {
            "instructions": jsontext.as_text(request.get("instructions")),
            "tools": rendering.tools_text(request.get("tools"), full=True),
        }
        return [self.table.field(name, text) for name, text in texts.items() if text]

    def _note_sizes(self, parts: list[Part], start: int, seen: list[int]) -> None:
        """Give each new item the token count that it had when it first appeared."""
        tokens, guessed = Counter[int](), set()
        for part in reversed(parts):
            if part.place < start:
                break
            tokens[part.place] += part.tokens
            guessed |= set() if part.measured else {part.place}
        for place, size in tokens.items():
            if "tokens" not in (item := self.table.items[seen[place]]) and item["kind"] != "earlier":
                item.update({"tokens": size} | ({} if place in guessed else {"measured": 1}))


def _changed_fields(before: CapturedTurn, after: CapturedTurn) -> set[str]:
    old, new = before.request.fields, after.request.fields
    names = {*old, *new} - {"client_metadata"}
    return {name for name in names if not same_json(old.get(name, b"null"), new.get(name, b"null"))}


def _changes(compared: TurnDiff, quotes_items: bool) -> dict[str, Any]:
    """List the changed fields and edited items. The page works out added and removed items by itself."""
    listed = [{"title": f"field {each['field']}", "detail": each["detail"]} for each in compared.fields]
    if quotes_items and any(change.kind in ("changed", "moved") for change in compared.diff.items):
        edits = (each for each in compared.items if each["kind"] in ("changed", "moved"))
        listed += [each | {"title": f"item {each['after']}, {each['title']}"} for each in edits]
    return {"changes": listed[:_CHANGES], "broke": compared.diff.broke_at}
