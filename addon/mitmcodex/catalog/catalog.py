"""Answer from the store where it is still right, and else from the files."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from mitmcodex.accounts.home import state_folder
from mitmcodex.captures import sources
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.catalog import growing
from mitmcodex.catalog import notes as noting
from mitmcodex.catalog.families import Family, Member, families_of
from mitmcodex.catalog.listing import Listed
from mitmcodex.catalog.notes import Facts, Notes
from mitmcodex.catalog.sharing import share_values
from mitmcodex.catalog.store import Store, fingerprint, key_of
from mitmcodex.conversation import prices
from mitmcodex.usage.facts import TurnFacts
from mitmcodex.usage.ledger import Ledger, Span
from mitmcodex.usage.tally import Sums, Tally

type Meter = Callable[[int], contextlib.AbstractContextManager[sources.Progress]]
"""Gets how many bytes are about to be read, and shows the progress."""

NAME = "catalog.db"
ALWAYS = Span()
_SCHEDULES = key_of("prices", [])
_READERS = (
    "actions captures captures/recording captures/rollouts catalog conversation "
    "display mitm/files protocol secrets usage"
)


def no_meter(size: int) -> contextlib.AbstractContextManager[sources.Progress]:
    return contextlib.nullcontext(lambda done, size: None)


@attrs.define(eq=False, repr=False)
class Catalog:
    files: Sequence[Listed]
    flows: sources.TurnSource
    meter: Meter
    _store: Store
    ranks: bool = False
    """Whether the costliest things and the misses are wanted. A rollout takes three times as long to read for those."""
    _notes: dict[str, Notes] = attrs.field(factory=dict)
    """Those that are known to be up to date, by path."""
    _by_rollout_id: dict[str, list[Listed]] = attrs.field(factory=dict)
    _passing: dict[str, Facts] = attrs.field(factory=dict)
    """The facts that are not to be stored: of pipes, of conversations, and of files named one by one."""

    @classmethod
    @contextlib.contextmanager
    def of(
        cls, files: Sequence[Listed], flows: sources.TurnSource, meter: Meter = no_meter, *, saves: bool = True
    ) -> Iterator["Catalog"]:
        """Open the catalog for these files. Of captures that the user named one by one, nothing is kept."""
        path = state_folder() / NAME
        is_needed = saves and not all(file.argument for file in files)
        is_used = is_needed or (not any(file.argument for file in files) and os.path.exists(path))  # noqa: PTH110
        with contextlib.closing(Store(path if is_used else None, saves=saves)) as store:
            for other in set(store.paths()) - {file.path for file in files}:
                if not Listed.of(other, other).size:  # it has been deleted or emptied
                    store.forget(other)
            kept = store.get(_SCHEDULES, (_code(), _prices()), dict[str, list[prices.Period]]) or {}
            prices.SCHEDULES.update(kept | prices.SCHEDULES)
            yield cls(files, flows, meter, store)
            if prices.SCHEDULES.keys() != kept.keys():
                store.put(_SCHEDULES, (_code(), _prices()), prices.SCHEDULES)

    def known(self, file: Listed) -> Notes | None:
        """Return a file's notes, unless it would have to be read."""
        if (notes := self._notes.get(file.path)) is None and file.stamp:
            notes = self._saved_notes(file)
            if notes is None or notes.stamp != file.stamp or (self.ranks and not notes.is_sized):
                return None
            self._notes[file.path] = notes
        return notes

    def at_hand(self) -> list[tuple[Listed, Notes]]:
        """Return the files whose notes have been asked for and found."""
        return [(file, self._notes[file.path]) for file in self.files if file.path in self._notes]

    def notes(self, files: Sequence[Listed]) -> list[tuple[Listed, Notes]]:
        """Return the files with their notes, after reading those that are new or have changed."""
        stale = [file for file in files if self.known(file) is None]
        done, total = 0, sum(file.size for file in stale)
        with self.meter(total) as progress:

            def advance(before: int, size: int, part: int, unpacked_size: int) -> None:
                progress(before + size * part // max(1, unpacked_size), total)

            for file in stale:
                self._read(file, functools.partial(advance, done, file.size), self.ranks)
                done += file.size
        return [(file, self._notes[file.path]) for file in files]

    def since(self, at: float) -> list[tuple[Listed, Notes]]:
        """Return the files that were written since then, and the rollouts that those may have copied."""
        wanted = {file.path for file in self.files if file.changed_at >= at}
        while True:
            found = self.notes([file for file in self.files if file.path in wanted])
            parents = {strand.parent for _, notes in found for strand in notes.strands if strand.parent}
            others = (file.path for file in self.files if file.path not in wanted)
            if not (more := {path for path in others if rollouts.thread_in(path) in parents}):
                return found
            wanted |= more

    def tallies(self, files: Iterable[tuple[Listed, Notes]], span: Span) -> Iterator[Sums]:
        for family in families_of(files):
            first, last = min(each.strand.first_at for each in family), max(each.strand.last_at for each in family)
            if first in span and last in span:
                yield self.tally(family, Tally if self.ranks else Sums)
            elif last < span.since:
                yield Sums([], [batch for batch in self.tally(family, Sums).batches if batch.quota], {}, {}, 0)
            elif first < span.until:
                yield self._ledger(family, span, self.ranks).close()

    def tally[T: Sums](self, family: Family, kind: type[T]) -> T | Tally:
        """Return a family's tally of all time. It is kept for as long as its files and the price table stay."""
        key = key_of(f"tally {family[0].key}", list(dict.fromkeys(member.file.path for member in family)))
        parts = [(each.file.name, each.file.stamp, each.notes.bases_stamp, each.key, each.parent) for each in family]
        is_sized = all(member.notes.is_sized for member in family)
        proof = _code(), _prices(), parts, is_sized
        tally: T | Tally | None = self._store.get(key, proof, kind)
        if tally is None:
            tally = self._ledger(family, ALWAYS, is_sized).close()
            if not any(member.file.path in self._passing for member in family):
                self._store.put(key, proof, tally)
                self._store.save_now_and_then()
        share_values(tally)
        return tally

    def _ledger(self, family: Family, span: Span, ranks: bool) -> Ledger:
        ledger = Ledger(span, ranks)
        for member in family:
            ledger.start_file(member.file.name)
            for facts in self.facts(member):
                ledger.add(facts)
        return ledger

    def facts(self, member: Member) -> list[TurnFacts]:
        file, thread = member.file, member.strand.thread
        if file.path in self._passing:
            found = self._passing[file.path].get(thread, [])
        else:
            kept = self._saved_facts(file, member.notes, thread)
            found = kept or self._read(file, lambda done, size: None, member.notes.is_sized).get(thread, [])
        if member.parent != member.strand.parent:
            for facts in found:
                facts.described = attrs.evolve(facts.described, parent=member.parent)
        return found

    def _saved_notes(self, file: Listed) -> Notes | None:
        notes = self._store.get(key_of("notes", [file.path]), _code(), Notes)
        return None if notes and notes.bases and notes.bases_stamp != self._stamp_of(notes.bases) else notes

    def _saved_facts(self, file: Listed, notes: Notes, thread: str) -> list[TurnFacts]:
        return self._store.get(key_of(f"facts {thread}", [file.path]), _proof(notes), list[TurnFacts]) or []

    def _read(self, file: Listed, progress: sources.Progress, sizes: bool) -> Facts:
        noted, before = None, self._saved_notes(file) if file.size >= growing.LARGE else None
        earlier, checksum = growing.checksums(file, before.stamp[0] if before else 0)  # first, as it may change again
        if before and earlier is not None and earlier == before.checksum and not before.problem:
            known = {strand.thread: self._saved_facts(file, before, strand.thread) for strand in before.strands}
            noted = growing.read_on(file, before, known, self.flows, progress, sizes) if all(known.values()) else None
        noted = noted or noting.note(file, self.flows, progress, sizes)
        notes = self._notes[file.path] = noted.notes
        notes.checksum, notes.bookmark = checksum, noting.NO_BOOKMARK if checksum is None else notes.bookmark
        notes.bases_stamp = self._stamp_of(notes.bases)
        self._store.forget(file.path)
        if not (file.stamp and noted.is_lasting) or (file.argument and self._store.is_on_disk):
            self._passing[file.path] = noted.facts
            return noted.facts
        self._store.put(key_of("notes", [file.path]), _code(), notes)
        for thread, facts in noted.facts.items():
            self._store.put(key_of(f"facts {thread}", [file.path]), _proof(notes), facts)
        self._store.save_now_and_then()
        return noted.facts

    def _stamp_of(self, bases: Sequence[str]) -> str:
        """Describe the rollouts that another continues, as they are now."""
        if bases and not self._by_rollout_id:
            for file in self.files:
                self._by_rollout_id.setdefault(file.path.rpartition(".jsonl")[0][-12:], []).append(file)
        return " ".join(str(file.stamp) for base in bases for file in self._by_rollout_id.get(base[-12:], ()))


def _proof(notes: Notes) -> object:
    return _code(), notes.stamp, notes.bases_stamp, notes.is_sized


@functools.cache
def _code() -> int:
    """Stands for the catalog's version, so that no change to a reader can be forgotten."""
    return fingerprint(*(Path(__file__).parents[1] / folder for folder in _READERS.split()))


@functools.cache
def _prices() -> int:
    found = importlib.util.find_spec("genai_prices")  # importing it takes longer than all the rest
    return fingerprint(Path(found.origin).parent) if found and found.origin else 0
