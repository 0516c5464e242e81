"""Chosen turns of several captures, read as one capture. That is how a conversation stands in for a file."""

import contextlib
import os
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from mitmcodex.captures.record import CapturedTurn, CaptureError

type Reader = Callable[..., Generator[CapturedTurn]]
"""`sources.read`, which lacks only the path and `only`."""


class Pick(NamedTuple):
    path: Path
    number: int
    """Counts the file's turns from 1."""
    offset: int = 0
    """Unless it is 0, the file is a sound recording, whose other turns need not be read."""


class Step(NamedTuple):
    turn: Pick
    twin: Pick | None = None
    """The same response in a rollout, which knows how its commands ended."""
    is_threads_last: bool = False


class Selection(Path):
    """It reads as the conversation's id, and names no file."""

    steps: Sequence[Step]
    threads: Collection[str]
    """Those whose sibling calls belong to it."""

    @classmethod
    def of(cls, name: str, steps: Sequence[Step], threads: Collection[str]) -> "Selection":
        made = cls(name)
        made.steps, made.threads = steps, threads
        return made

    def with_segments(self, *segments: str | os.PathLike[str]) -> Path:  # type: ignore[override]
        return Path(*segments)

    def read(self, reader: Reader, progress: Callable[[int, int], None]) -> Iterator[CapturedTurn]:
        """Yield the turns. A file is open only from its first chosen turn to its last. Raises `CaptureError`."""
        picks = [pick for step in self.steps for pick in (step.turn, step.twin) if pick]
        by_path: dict[Path, list[Pick]] = {}
        for pick in picks:
            by_path.setdefault(pick.path, []).append(pick)
        cursors = {path: _Cursor.of(reader, own, self.threads) for path, own in by_path.items()}
        with contextlib.ExitStack() as stack:
            for cursor in cursors.values():
                stack.callback(cursor.records.close)
            for done, step in enumerate(self.steps):
                turn = yield from cursors[step.turn.path].take(step.turn.number)
                twin = (yield from cursors[step.twin.path].take(step.twin.number)) if step.twin else None
                progress(done, len(self.steps))
                if turn:
                    yield _as_shown(turn, twin, step)
            for cursor in cursors.values():
                yield from cursor.rest()
        if problems := [cursor.problem for cursor in cursors.values() if cursor.problem]:
            raise CaptureError("\n".join(problems))


@attrs.define(repr=False)
class _Cursor:
    records: Generator[CapturedTurn]
    threads: Collection[str]
    wanted: set[int]
    numbers: dict[int, int]
    """By offset, where turns are skipped."""
    problem: str = ""
    _number: int = 0
    _passed: dict[int, CapturedTurn] = attrs.field(factory=dict)

    @classmethod
    def of(cls, reader: Reader, picks: Sequence[Pick], threads: Collection[str]) -> "_Cursor":
        numbers = {pick.offset: pick.number for pick in picks if pick.offset}
        records = reader(picks[0].path, only=numbers.__contains__ if numbers else None)
        return cls(records, threads, {pick.number for pick in picks}, numbers)

    def take(self, number: int) -> Generator[CapturedTurn, None, CapturedTurn | None]:
        """Read on to a turn and return it. The sibling calls on the way are yielded."""
        while self._number < number and (record := self._next()):
            if record.meta.kind == "turn":
                self._number = self.numbers.get(record.offset, self._number + 1)
                if self._number in self.wanted:
                    self._passed[self._number] = record
            elif record.meta.thread in self.threads:
                yield record
        self.wanted.discard(number)
        if (turn := self._passed.pop(number, None)) and turn.from_rollout and not self.wanted:
            yield from self.rest()
        return turn

    def rest(self) -> Iterator[CapturedTurn]:
        """Read to the end, where damage is named, and yield the last sibling calls."""
        for record in iter(self._next, None):
            if record.meta.kind != "turn" and record.meta.thread in self.threads:
                yield record

    def _next(self) -> CapturedTurn | None:
        try:
            return next(self.records, None)
        except CaptureError as error:
            self.problem = str(error)
            return None


def _as_shown(turn: CapturedTurn, twin: CapturedTurn | None, step: Step) -> CapturedTurn:
    """Add what only the rollout knows."""
    if not twin:
        return turn if turn.origin == "own" else attrs.evolve(turn, origin="own")  # the copies are not among the steps
    return attrs.evolve(
        turn,
        executions=twin.executions,
        later_outputs=twin.later_outputs if step.is_threads_last else (),  # any other is in the next request
        noted_quota=turn.quota or twin.quota,
        login=twin.login,
        plan=twin.plan,
        repository=twin.repository,
    )
