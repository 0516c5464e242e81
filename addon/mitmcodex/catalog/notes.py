"""Read one file, and note what the catalog keeps of it: the facts of each thread's turns, and a few names."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import attrs
import msgspec

from mitmcodex.captures import sources
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.captures.rollouts import files as rollouts
from mitmcodex.captures.rollouts.bookmarks import Bookmark, BookmarkHolder
from mitmcodex.captures.threads import TITLE, Thread, excerpt, own_words
from mitmcodex.catalog.listing import Listed, Stamp
from mitmcodex.protocol.items import is_typed, typed_text
from mitmcodex.usage.facts import TurnFacts

type Facts = dict[str, list[TurnFacts]]
"""By thread."""

NO_BOOKMARK = msgspec.Raw(b"null")
_PROMPT_WIDTH = 200
_TURNS_AHEAD = 64


class Strand(msgspec.Struct, array_like=True, gc=False):
    """The turns that one thread has in one file."""

    thread: str
    first_at: float
    last_at: float
    active_at: float
    """When the last turn began that a client asked a model. Negative if there is none."""
    name: str = ""
    kind: str = ""
    parent: str = ""
    prompt: str = ""
    """The start of the first, unless the thread has a parent, whose prompts it inherits."""

    @classmethod
    def of(cls, turns: list[TurnFacts], prompt: str) -> "Strand":
        times = [facts.at for facts in turns]
        asked = [facts.at for facts in turns if not (facts.prewarm or facts.resent or facts.is_replayed)]
        strand = cls(turns[0].thread, min(times), max(times), max(asked, default=-1.0))
        for described in (facts.described for facts in turns):
            strand.kind, strand.parent = described.kind or strand.kind, described.parent or strand.parent
            strand.name = strand.name or described.name
            if strand.name and strand.parent:
                break
        strand.prompt = "" if strand.parent else prompt
        return strand

    @property
    def described(self) -> Thread:
        return Thread(self.thread, self.name, self.kind, self.parent)


class Notes(msgspec.Struct, array_like=True, gc=False):
    stamp: Stamp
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
    checksum: int | None = None
    """Of a large file's bytes, to tell later that it has only grown."""
    bookmark: msgspec.Raw = NO_BOOKMARK
    """Of a large rollout. It stays encoded, since it is seldom needed."""

    @property
    def order(self) -> tuple[bool, str, bool]:
        """The ledger takes recordings first, and a parent's rollout before its forks'."""
        return self.is_rollout, self.began, self.is_rollout and any(strand.parent for strand in self.strands)


@attrs.define
class Noted:
    notes: Notes
    facts: Facts
    prompts: dict[str, str]
    is_lasting: bool = True
    """False if the system failed to read the file, which it may not the next time."""

    def sum_up(self) -> "Noted":
        self.notes.strands = [Strand.of(turns, self.prompts.get(key, "")) for key, turns in self.facts.items()]
        return self


def note(
    file: Listed,
    flows: sources.TurnSource,
    progress: sources.Progress,
    sizes: bool,
    only: Callable[[int], bool] | None = None,
    bookmark: Bookmark | None = None,
) -> Noted:
    """Read a file. `only` and `bookmark` choose a part of it, as they do for `sources.read`."""
    from mitmcodex.catalog.changes import ChangeWatch  # these are slow to import, and most commands read no file
    from mitmcodex.usage.learning import Learner

    noted, changes, holder = Noted(notes := Notes(file.stamp), {}, {}), ChangeWatch(), BookmarkHolder(bookmark)

    def warn(message: str) -> None:
        notes.warning = message

    turns = sources.read(file.source, flows, progress, detail="items", warn=warn, only=only, holder=holder)
    try:
        for learnt in Learner(sizes).take(_read_ahead(turns)):
            turn, facts = learnt.turn, learnt.facts
            noted.facts.setdefault(facts.thread, []).append(facts)
            is_typed_by_user = not facts.prewarm and facts.described.kind != TITLE
            if facts.thread not in noted.prompts and facts.described.name and is_typed_by_user:
                noted.prompts[facts.thread] = _prompt_in(turn, facts.described)
            changes.take(learnt)
            notes.is_rollout, notes.bases = turn.from_rollout, turn.bases
    except CaptureError as error:
        notes.problem, notes.is_empty = str(error), isinstance(error, sources.NoTurns)
        noted.is_lasting = not isinstance(error, sources.SystemFailed)
    changes.end()
    notes.is_sized = sizes or not notes.is_rollout
    with contextlib.suppress(UnicodeEncodeError):  # a lone surrogate
        notes.bookmark = msgspec.Raw(msgspec.json.encode(holder.bookmark))
    if notes.is_rollout and file.stamp:
        with contextlib.suppress(OSError):
            notes.began = rollouts.began_in(sources.head_of(file.source, unpacks=True))
    return noted.sum_up()


def _read_ahead(turns: Iterable[CapturedTurn]) -> Iterator[CapturedTurn]:
    """Take a rollout's turns in runs, which keeps each step's code in the processor's cache. They share their items."""
    run: list[CapturedTurn] = []
    try:
        for turn in turns:
            run.append(turn)
            if len(run) == _TURNS_AHEAD or not turn.from_rollout:
                yield from run
                run.clear()
    except CaptureError:
        yield from run
        raise
    yield from run


def _prompt_in(turn: CapturedTurn, thread: Thread) -> str:
    if thread.parent:
        return ""
    typed = next(filter(is_typed, turn.split_body.items or turn.request.items), None)
    return excerpt(own_words(typed_text(typed)), _PROMPT_WIDTH) if typed else ""
