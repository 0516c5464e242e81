"""The figures as plain data, which `usage` prints and the report draws."""

import heapq
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from mitmcodex.captures.rollouts.files import LIMITS
from mitmcodex.captures.threads import Thread, lineage
from mitmcodex.protocol.text import counted, one_line
from mitmcodex.usage import quota
from mitmcodex.usage.entry import Spot
from mitmcodex.usage.facts import UNKNOWN
from mitmcodex.usage.tally import Batch, Loss, Sums, Tally
from mitmcodex.usage.weights import TYPICAL, Weight, Weights

type Row = dict[str, Any]
type Points = dict[str, dict[str, float]]
"""Of quota, by account and window."""
type Place = Callable[[Spot], Row]
"""Says where a turn can be seen."""

_COUNTS = {name: attrgetter(name) for name in ("turns", "input", "cached", "output", "reasoning", "cache_write")}


def _calendar(form: str) -> Callable[[Batch], str]:
    return lambda batch: time.strftime(form, time.localtime(batch.at)) if batch.at else UNKNOWN


PERIODS = {"day": _calendar("%Y-%m-%d"), "week": _calendar("%G-W%V"), "month": _calendar("%Y-%m")}
KEYS: dict[str, Callable[[Batch], str]] = {
    **PERIODS,
    "project": lambda batch: batch.project or UNKNOWN,
    "account": attrgetter("account"),
    "model": attrgetter("model"),
    "thread": attrgetter("thread"),
}


class Totals:
    """Puts tallies together, and works out what depends on them all: projects, logins and quota."""

    def __init__(self, tallies: Iterable[Sums]) -> None:
        self.batches: list[Batch] = []
        self.threads: dict[str, Thread] = {}
        self._weights, self._losses, self._repeats = Weights(), list[Loss](), 0
        earlier: list[Batch] = []
        for tally in tallies:
            self.batches += tally.batches
            earlier += tally.earlier
            self.threads |= tally.threads
            self._repeats += tally.repeats
            if isinstance(tally, Tally):
                self._weights.merge(tally.weights)
                self._losses += tally.losses
        share_projects(self.batches, self.threads)
        quota.tell_logins_apart(earlier + self.batches)
        quota.note_rises(self.batches, earlier)

    def overall(self, top: int, place: Place) -> Row:
        lost: Counter[str] = Counter()
        for loss in self._losses:
            lost[loss.cause] += loss.lost
        miss_costs = [loss.cost for loss in self._losses if loss.cost is not None]
        return _sum_with_elsewhere("total", self.batches) | {
            "shares": self._weights.tokens_by_group(),
            "costs": self._weights.costs_by_group(),
            "costliest": [_weight(each, place) for each in self._weights.costliest(top)],
            "miss_count": len(self._losses),
            "miss_cost": _rounded(sum(miss_costs)) if miss_costs else None,
            "lost": dict(lost.most_common()),
            "misses": [_miss(loss, place) for loss in heapq.nlargest(top, self._losses, key=_rank_of_loss)],
        }

    def by(self, key: str) -> list[Row]:
        """Total the turns by `key`. Periods are in order, and the rest have the costliest first."""
        if key == "thread":
            return self.conversations()[0]
        summed = _sum_with_elsewhere if key == "account" else sum_of
        rows = [summed(name, group) for name, group in _grouped(self.batches, KEYS[key]).items()]
        if key in PERIODS:
            return sorted(rows, key=lambda row: row["key"])
        return sorted(rows, key=lambda row: (-row["priced_cost"], -row["input"] - row["output"]))

    def conversations(self, top: int | None = None) -> tuple[list[Row], int]:
        """Return the totals of the `top` costliest conversations, and how many there are in all."""
        groups = by_conversation(self.batches, self.threads)
        ranked = sorted(groups, key=lambda key: _rank(groups[key]), reverse=True)
        return [self._conversation(key, groups[key]) for key in ranked[:top]], len(groups)

    def notes(self) -> list[str]:
        """Say what the figures leave out."""
        notes = []
        if uncounted := sum(batch.turns for batch in self.batches if not batch.is_counted):
            reasons = "was replayed at no cost, failed, was interrupted, or is from a cassette or a very old rollout"
            notes.append(f"No tokens were counted for {counted(uncounted, 'turn')}. Such a turn {reasons}.")
        if self._repeats:
            notes.append(f"Counted once, though they are in two files: {counted(self._repeats, 'turn')}.")
        return notes + [LIMITS] * any(batch.from_rollout for batch in self.batches)

    def _conversation(self, key: str, batches: Sequence[Batch]) -> Row:
        apart = {name: self._thread(name, group) for name, group in _grouped(batches, KEYS["thread"]).items()}
        return (apart[key] if apart.keys() == {key} else self._thread(key, batches)) | {"threads": list(apart.values())}

    def _thread(self, key: str, batches: Sequence[Batch]) -> Row:
        thread = self.threads.get(key) or Thread()
        return sum_of(key, batches) | {"name": thread.name, "kind": thread.kind, "parent": thread.parent or None}


def by_conversation(batches: Iterable[Batch], threads: dict[str, Thread]) -> dict[str, list[Batch]]:
    groups: dict[str, list[Batch]] = {}
    for thread, own in _grouped(batches, KEYS["thread"]).items():
        groups.setdefault(lineage(thread, threads)[-1], []).extend(own)
    return groups


def share_projects(batches: Sequence[Batch], threads: dict[str, Thread]) -> None:
    """Give a turn that names only its folder that folder's repository, and one with neither its conversation's."""
    wider = {batch.folder: batch.project for batch in batches if batch.folder and batch.project != batch.folder}
    by_thread: dict[str, str] = {}
    for batch in batches:
        if batch.project:
            batch.project = by_thread[batch.thread] = wider.get(batch.project, batch.project)
    for batch in batches:
        if not batch.project and batch.thread:
            batch.project = by_thread.get(lineage(batch.thread, threads)[-1], "")


def sum_of(key: str, batches: Sequence[Batch]) -> Row:
    counts = {name: sum(map(count_in, batches)) for name, count_in in _COUNTS.items()}
    unpriced = [batch for batch in batches if batch.cost is None]
    priced = round(sum([batch.cost or 0.0 for batch in batches], 0.0), 9)
    return {
        "key": key,
        **counts,
        "hit_rate": counts["cached"] / counts["input"] if counts["input"] else None,
        "cost": priced if len(unpriced) < len(batches) else None,
        "priced_cost": priced,
        "unpriced_models": sorted({batch.priced_as for batch in unpriced if batch.is_counted}),
        "unpriced_turns": sum(batch.turns for batch in unpriced),
        "quota": _points(batches, "rises"),
    }


def _sum_with_elsewhere(key: str, batches: Sequence[Batch]) -> Row:
    """Sum up whole accounts. Use from elsewhere is theirs, but no day's, project's, model's or thread's."""
    used = {"quota": _points(batches, "rises", "elsewhere"), "quota_elsewhere": _points(batches, "elsewhere")}
    return sum_of(key, batches) | used


def _points(batches: Sequence[Batch], *fields: str) -> Points:
    used: Points = {}
    for field in fields:
        for batch in batches:
            for window, rise in getattr(batch, field):
                windows = used.setdefault(batch.account, {})
                if rise or window not in windows:
                    windows[window] = round(windows.get(window, 0.0) + rise, 3)
    return used


def _rank_of_loss(loss: Loss) -> float:
    return loss.lost * (TYPICAL.fresh - TYPICAL.cached) if loss.cost is None else loss.cost


def _rank(batches: Sequence[Batch]) -> tuple[float, int]:
    cost = sum([batch.cost or 0.0 for batch in batches])
    return round(cost, 9), sum([batch.input + batch.output for batch in batches])


def quota_texts(used: Points) -> Iterator[str]:
    """Say for each account what it used of its quota windows, leaving out those that did not move."""
    for account, windows in used.items():
        rises = ", ".join(f"{rise:g}% of {window}" for window, rise in windows.items() if rise) or "0%"
        yield one_line(rises if account == UNKNOWN else f"{account}: {rises}")


def _grouped(batches: Iterable[Batch], key: Callable[[Batch], str]) -> dict[str, list[Batch]]:
    groups: dict[str, list[Batch]] = {}
    for batch in batches:
        groups.setdefault(key(batch), []).append(batch)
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
        "command": weight.spot.command("show"),
        **place(weight.spot),
    }


def _miss(miss: Loss, place: Place) -> Row:
    found = {"cause": miss.cause, "detail": miss.detail, "lost": miss.lost, "cost": _rounded(miss.cost)}
    return found | {"command": miss.command, **place(miss.spot)}


def _rounded(cost: float | None) -> float | None:
    return None if cost is None else round(cost, 9)
