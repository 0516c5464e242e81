"""Read one file, and note what the catalog keeps of it: the facts of each thread's turns, and a few names."""

import contextlib

import attrs
import msgspec

from mitmcodex.captures import sources
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.captures.threads import TITLE, Thread, excerpt, own_words
from mitmcodex.catalog.changes import ChangeWatch
from mitmcodex.catalog.listing import Listed
from mitmcodex.protocol.items import is_typed, typed_text
from mitmcodex.usage.facts import TurnFacts
from mitmcodex.usage.learning import Learner

_PROMPT_WIDTH = 200


class Strand(msgspec.Struct, array_like=True, gc=False):
    """The turns that one thread has in one file."""

    thread: str
    first_at: float
    last_at: float
    active_at: float = -1.0
    """When the last turn began that a client asked a model. Negative if there is none."""
    name: str = ""
    kind: str = ""
    parent: str = ""
    prompt: str = ""
    """The start of the first, unless the thread has a parent, whose prompts it inherits."""

    @property
    def described(self) -> Thread:
        return Thread(self.thread, self.name, self.kind, self.parent)


class Notes(msgspec.Struct, array_like=True, gc=False):
    strands: list[Strand] = []
    began: str = ""
    """For a rollout, its first time as text that sorts."""
    is_rollout: bool = False
    is_sized: bool = True
    """Whether its facts have what the rankings need."""
    bases: tuple[str, ...] = ()
    """The ids of the rollouts that this one continues."""
    bases_stamp: str = ""
    problem: str = ""
    is_empty: bool = False
    """Whether the problem is only that it has no turn."""
    warning: str = ""

    @property
    def order(self) -> tuple[bool, str, bool]:
        """The ledger takes recordings first, and a parent's rollout before its forks'."""
        return self.is_rollout, self.began, self.is_rollout and any(strand.parent for strand in self.strands)


@attrs.frozen
class Noted:
    notes: Notes
    facts: dict[str, list[TurnFacts]]
    is_lasting: bool
    """False if the system failed to read the file, which it may not the next time."""


def note(file: Listed, flows: sources.TurnSource, progress: sources.Progress, sizes: bool) -> Noted:
    notes, is_lasting, changes = Notes(), True, ChangeWatch()
    strands: dict[str, Strand] = {}
    facts: dict[str, list[TurnFacts]] = {}

    def warn(message: str) -> None:
        notes.warning = message

    try:
        for learnt in Learner(sizes).take(sources.read(file.source, flows, progress, detail="items", warn=warn)):
            turn, thread, at = learnt.turn, learnt.facts.thread, learnt.facts.at
            facts.setdefault(thread, []).append(learnt.facts)
            _follow(strands.get(thread) or strands.setdefault(thread, Strand(thread, at, at)), turn, learnt.facts)
            changes.take(learnt)
            notes.is_rollout, notes.bases = turn.from_rollout, turn.bases
    except CaptureError as error:
        notes.problem, notes.is_empty = str(error), isinstance(error, sources.NoTurns)
        is_lasting = not isinstance(error, sources.SystemFailed)
    changes.end()
    notes.strands, notes.is_sized = list(strands.values()), sizes or not notes.is_rollout
    if notes.is_rollout and file.stamp:
        with contextlib.suppress(OSError):
            notes.began = rollouts.began_in(sources.head_of(file.source, unpacks=True))
    return Noted(notes, facts, is_lasting)


def _follow(strand: Strand, turn: CapturedTurn, facts: TurnFacts) -> None:
    described = facts.described
    strand.first_at, strand.last_at = min(strand.first_at, facts.at), max(strand.last_at, facts.at)
    if not (facts.prewarm or facts.resent or facts.is_replayed):
        strand.active_at = max(strand.active_at, facts.at)
    if not (strand.name and strand.parent):
        strand.kind, strand.parent = described.kind or strand.kind, described.parent or strand.parent
        strand.name = strand.name or described.name
    if described.name and not (strand.prompt or strand.parent or facts.prewarm or described.kind == TITLE):
        typed = next(filter(is_typed, turn.split_body.items or turn.request.items), None)
        strand.prompt = excerpt(own_words(typed_text(typed)), _PROMPT_WIDTH) if typed else ""
