"""The figures as plain data, which `usage` prints and the report draws."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

from mitmcodex.captures.rollouts.files import LIMITS
from mitmcodex.captures.threads import Thread
from mitmcodex.protocol.quota import GENERAL
from mitmcodex.protocol.text import counted, one_line
from mitmcodex.usage.entry import UNKNOWN, Entry
from mitmcodex.usage.ledger import Ledger
from mitmcodex.usage.misses import Miss
from mitmcodex.usage.weights import RANKED, Weight

type Row = dict[str, Any]
type Place = Callable[[Entry], Row]
"""Says where a turn can be seen."""

KEYS: dict[str, Callable[[Entry], str]] = {
    "day": lambda entry: f"{datetime.fromtimestamp(entry.at, UTC).astimezone():%Y-%m-%d}" if entry.at else UNKNOWN,
    "account": lambda entry: entry.account,
    "model": lambda entry: entry.model,
    "thread": lambda entry: entry.thread,
}
_JITTER = 2.0
"""Answers that overlap report a quota out of order. A larger drop is a reset."""


class Totals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._rises = _quota_rises([*ledger.earlier, *ledger.entries])

    def overall(self, top: int, place: Place) -> Row:
        ledger = self._ledger
        lost: Counter[str] = Counter()
        for miss in ledger.misses:
            lost[miss.cause] += miss.lost
        return self._sum("total", ledger.entries) | {
            "shares": ledger.weights.by_group(),
            "costliest": [_weight(each, place) for group in RANKED for each in ledger.weights.costliest(group, top)],
            "lost": dict(lost.most_common()),
            "misses": [_miss(miss, place) for miss in heapq.nlargest(top, ledger.misses, key=lambda miss: miss.lost)],
        }

    def by(self, key: str) -> list[Row]:
        """Total the turns by `key`. Days are in order, and the rest have the most tokens first."""
        entries = self._ledger.entries
        if key == "thread":
            groups = _grouped(entries, lambda entry: self._ledger.conversation_of(entry.thread))
            rows = [self._conversation(name, group) for name, group in groups.items()]
        else:
            rows = [self._sum(name, group) for name, group in _grouped(entries, KEYS[key]).items()]
        return sorted(rows, key=lambda row: row["key"] if key == "day" else -row["input"] - row["output"])

    def notes(self) -> list[str]:
        """Say what the figures leave out."""
        ledger, notes = self._ledger, []
        if uncounted := sum(not entry.is_counted for entry in ledger.entries):
            reasons = "failed, was interrupted, or is from a cassette or a very old rollout"
            notes.append(f"No tokens were counted for {counted(uncounted, 'turn')}. Such a turn {reasons}.")
        if ledger.repeats.count:
            notes.append(f"Counted once, though they are in two files: {counted(ledger.repeats.count, 'turn')}.")
        return notes + [LIMITS] * ledger.has_rollouts

    def _conversation(self, key: str, entries: Sequence[Entry]) -> Row:
        apart = {name: self._thread(name, group) for name, group in _grouped(entries, KEYS["thread"]).items()}
        return (apart[key] if apart.keys() == {key} else self._thread(key, entries)) | {"threads": list(apart.values())}

    def _thread(self, key: str, entries: Sequence[Entry]) -> Row:
        thread = self._ledger.threads.get(key) or Thread()
        return self._sum(key, entries) | {"name": thread.name, "kind": thread.kind, "parent": thread.parent or None}

    def _sum(self, key: str, entries: Sequence[Entry]) -> Row:
        used = [entry.usage for entry in entries if entry.usage]
        tokens = {name: sum(map(attrgetter(name), used)) for name in ("input", "cached", "output", "reasoning")}
        unpriced = sorted({entry.priced_as for entry in entries if entry.usage and entry.cost is None})
        priced = round(sum(entry.cost or 0.0 for entry in entries), 9)
        quota: dict[str, dict[str, float]] = {}
        for entry in entries:
            for window, rise in self._rises.get(id(entry), ()):
                windows = quota.setdefault(entry.account, {})
                if rise or window not in windows:
                    windows[window] = round(windows.get(window, 0.0) + rise, 3)
        return {
            "key": key,
            "turns": len(entries),
            **tokens,
            "hit_rate": tokens["cached"] / tokens["input"] if tokens["input"] else None,
            "cost": None if unpriced else priced,
            "priced_cost": priced,
            "unpriced_models": unpriced,
            "quota": quota,
        }


def quota_texts(row: Row) -> Iterator[tuple[str, str]]:
    """Yield each account with what it used of its quota windows, leaving out those that did not move."""
    for account, windows in row["quota"].items():
        yield account, ", ".join(f"{rise:g}% of {window}" for window, rise in windows.items() if rise) or "0%"


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], str]) -> dict[str, list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups


def _quota_rises(entries: list[Entry]) -> dict[int, list[tuple[str, float]]]:
    """Map each entry's `id` to how far its account's quota windows had risen since the reading before."""
    highest: dict[tuple[str, str], float] = {}
    rises: dict[int, list[tuple[str, float]]] = {}
    for entry in sorted(entries, key=lambda entry: entry.at):
        for limit, windows in entry.quota.items():
            for label, used in windows.items():
                window = label if limit == GENERAL else f"{limit} {label}"
                before = highest.get((entry.account, window), used)
                highest[entry.account, window] = used if used < before - _JITTER else max(used, before)
                rises.setdefault(id(entry), []).append((window, max(0.0, used - before)))
    return rises


def _weight(weight: Weight, place: Place) -> Row:
    return {
        "kind": weight.group,
        "name": one_line(weight.name, 200),
        "tokens": weight.tokens,
        "size": weight.size,
        "turns": weight.turns,
        "estimated": not weight.measured,
        "command": weight.entry.command("show"),
        **place(weight.entry),
    }


def _miss(miss: Miss, place: Place) -> Row:
    return {"cause": miss.cause, "detail": miss.detail, "lost": miss.lost, "command": miss.command, **place(miss.entry)}
