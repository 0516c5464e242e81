"""The figures as plain data, which `usage` prints and the report draws."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import attrs

from mitmcodex.captures.rollouts.files import LIMITS
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol.text import counted
from mitmcodex.usage.entry import Entry
from mitmcodex.usage.facts import UNKNOWN
from mitmcodex.usage.ledger import Ledger
from mitmcodex.usage.misses import Miss
from mitmcodex.usage.weights import Weight

type Row = dict[str, Any]
type Place = Callable[[Entry], Row]
"""Says where a turn can be seen."""


def _calendar(form: str) -> Callable[[Entry], str]:
    return lambda entry: (
        datetime.fromtimestamp(at, UTC).astimezone().strftime(form) if (at := entry.facts.at) else UNKNOWN
    )


_PERIODS = {"day": _calendar("%Y-%m-%d"), "week": _calendar("%G-W%V"), "month": _calendar("%Y-%m")}
KEYS: dict[str, Callable[[Entry], str]] = {
    **_PERIODS,
    "project": lambda entry: entry.project or UNKNOWN,
    "account": lambda entry: entry.account,
    "model": lambda entry: entry.facts.model,
    "thread": lambda entry: entry.facts.thread,
}


class Totals:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def overall(self, top: int, place: Place) -> Row:
        ledger = self._ledger
        lost: Counter[str] = Counter()
        for miss in ledger.misses:
            lost[miss.cause] += miss.lost
        return self._sum("total", ledger.entries) | {
            "shares": ledger.weights.tokens_by_group(),
            "costs": ledger.weights.costs_by_group(),
            "costliest": [_weight(each, place) for each in ledger.weights.costliest(top)],
            "miss_count": len(ledger.misses),
            "lost": dict(lost.most_common()),
            "misses": [_miss(miss, place) for miss in heapq.nlargest(top, ledger.misses, key=lambda miss: miss.lost)],
        }

    def by(self, key: str) -> list[Row]:
        """Total the turns by `key`. Periods are in order, and the rest have the costliest first."""
        entries = self._ledger.entries
        if key == "thread":
            groups = _grouped(entries, lambda entry: self._ledger.conversation_of(entry.facts.thread))
            rows = [self._conversation(name, group) for name, group in groups.items()]
        else:
            rows = [self._sum(name, group) for name, group in _grouped(entries, KEYS[key]).items()]
        if key in _PERIODS:
            return sorted(rows, key=lambda row: row["key"])
        return sorted(rows, key=lambda row: (-row["priced_cost"], -row["input"] - row["output"]))

    def notes(self) -> list[str]:
        """Say what the figures leave out."""
        ledger, notes = self._ledger, []
        if uncounted := sum(not entry.usage for entry in ledger.entries):
            reasons = "failed, was interrupted, or is from a cassette or a very old rollout"
            notes.append(f"No tokens were counted for {counted(uncounted, 'turn')}. Such a turn {reasons}.")
        if ledger.repeats.count:
            notes.append(f"Counted once, though they are in two files: {counted(ledger.repeats.count, 'turn')}.")
        return notes + [LIMITS] * any(entry.facts.from_rollout for entry in ledger.entries)

    def _conversation(self, key: str, entries: Sequence[Entry]) -> Row:
        apart = {name: self._thread(name, group) for name, group in _grouped(entries, KEYS["thread"]).items()}
        return (apart[key] if apart.keys() == {key} else self._thread(key, entries)) | {"threads": list(apart.values())}

    def _thread(self, key: str, entries: Sequence[Entry]) -> Row:
        thread = self._ledger.threads.get(key) or Thread()
        return self._sum(key, entries) | {"name": thread.name, "kind": thread.kind, "parent": thread.parent or None}

    def _sum(self, key: str, entries: Sequence[Entry]) -> Row:
        used = [entry.usage for entry in entries if entry.usage]
        tokens = {name: sum(map(attrgetter(name), used)) for name in attrs.fields_dict(Usage)}
        unpriced = sorted({entry.facts.priced_as for entry in entries if entry.usage and not entry.rates})
        costs = [cost for entry in entries if (cost := entry.cost) is not None]
        priced = round(sum(costs, 0.0), 9)
        quota: dict[str, dict[str, float]] = {}
        for entry in entries:
            for window, rise in self._ledger.rises.get(entry, ()):
                windows = quota.setdefault(entry.account, {})
                if rise or window not in windows:
                    windows[window] = round(windows.get(window, 0.0) + rise, 3)
        return {
            "key": key,
            "turns": len(entries),
            **tokens,
            "hit_rate": tokens["cached"] / tokens["input"] if tokens["input"] else None,
            "cost": priced if costs else None,
            "priced_cost": priced,
            "unpriced_models": unpriced,
            "unpriced_turns": len(entries) - len(costs),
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


def _weight(weight: Weight, place: Place) -> Row:
    return {
        "kind": weight.group,
        "name": weight.name,
        "largest": weight.largest,
        "cost": _rounded(weight.cost),
        "tokens": weight.tokens,
        "size": weight.size,
        "turns": weight.turns,
        "estimated": not weight.measured,
        "command": weight.entry.command("show"),
        **place(weight.entry),
    }


def _miss(miss: Miss, place: Place) -> Row:
    found = {"cause": miss.cause, "detail": miss.detail, "lost": miss.lost, "cost": _rounded(miss.cost)}
    return found | {"command": miss.command, **place(miss.entry)}


def _rounded(cost: float | None) -> float | None:
    return None if cost is None else round(cost, 9)
