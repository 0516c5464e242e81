"""Take a recorded response over into the live run: its folders, sessions, fakes and the values that tools printed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache

import attrs

from mitmcodex.playback import endings, values, waiting
from mitmcodex.playback.folders import moved
from mitmcodex.playback.history import History
from mitmcodex.playback.jobs import Job, Run
from mitmcodex.playback.matching import Matcher, without_open_outputs
from mitmcodex.playback.varying import HANDLE, handle_in, without_folders
from mitmcodex.secrets.restoring import originals, restored


@attrs.frozen(slots=False, eq=False, repr=False)
class Pairing:
    """A recorded history beside a live one with the same outline."""

    recorded: History
    live: History

    @cached_property
    def jobs(self) -> list[tuple[Job, Job]]:
        """The pairs of jobs. Those from before a compaction count only if both sides know of them."""
        old, new = self.recorded, self.live
        starts = (0, 0) if old.earlier == new.earlier else (old.earlier, new.earlier)
        return list(zip(old.jobs[starts[0] :], new.jobs[starts[1] :], strict=False))

    @property
    def own_jobs(self) -> list[tuple[Job, Job]]:
        return [(old, new) for old, new in self.jobs if new not in self.live.inherited]

    @cached_property
    def runs(self) -> dict[Run, Run]:
        """The live command for each recorded one."""
        return {old: new for jobs in self.jobs for old, new in endings.counterparts(*jobs)}

    @cached_property
    def sessions(self) -> dict[str, str]:
        return {old.session: new.session for old, new in self.runs.items() if old.session and new.session}

    @cached_property
    def cells(self) -> dict[str, str]:
        return {old.cell: new.cell for old, new in self.jobs if old.cell and new.cell}

    @cached_property
    def fakes(self) -> dict[str, str]:
        steady = Matcher().steady_output  # a cassette has stand-ins for the dates and ids around them
        differing = (values.changed_fakes(steady(old, ()), steady(new, ())) for old, new in self._outputs if old != new)
        return {fake: original for found in differing for fake, original in found.items()}

    @cached_property
    def printed(self) -> dict[str, dict[str, int]]:
        """For each recorded value, the live ones in its place, each with the first job that printed it."""
        found: dict[str, dict[str, int]] = defaultdict(dict)
        for place, (old_text, new_text) in enumerate(self._outputs):
            for old, new in values.changed_values(old_text, new_text) if old_text != new_text else ():
                found[old].setdefault(new, place)
        return dict(found)

    def swaps_for(self, text: str) -> dict[str, str]:
        """Return the live value for each one in a text that can only have come from a tool's output."""
        sure = {old: news for old, news in self.printed.items() if len(news) == 1 and old in text}
        found = ((old, new, place) for old, news in sure.items() for new, place in news.items())
        return {old: new for old, new, place in found if not self._has_other_source(old, place)}

    def _has_other_source(self, value: str, place: int) -> bool:
        """Whether the user or the model had the value before it was printed, or the live run has it too."""
        recorded, live = self.recorded, self.live
        before = recorded.items[: recorded.items.index(self.jobs[place][0].call) + 1]
        spoken = (item.text for item in before if value.encode() in item.raw)
        texts = (*spoken, *recorded.key.folders, *live.key.folders, *(new for _, new in self._outputs))
        return any(values.has_word(text, value) for text in texts)

    @cached_property
    def _outputs(self) -> list[tuple[str, str]]:
        old_folders, new_folders = self.recorded.key.folders, self.live.key.folders
        return [(_relative(old.output, old_folders), _relative(new.output, new_folders)) for old, new in self.jobs]


def unswapped(entries: Sequence[str], pairings: Sequence[Pairing]) -> list[str]:
    """Put the recorded values back in a key's entries."""
    swaps = {new: old for pairing in pairings for old, news in pairing.printed.items() for new in news}
    return [values.swapped(entry, swaps) for entry in entries]


@attrs.frozen
class Translation:
    """Rewrites a recorded response's texts for the live run."""

    folders: Mapping[str, str]
    handles: Mapping[str, str]
    fakes: Mapping[str, str]
    fakes_in_code: Mapping[str, str]
    """Those that stand for a plain word, or for a part of a prompt."""
    values: Mapping[str, str]
    cells: Mapping[str, str]
    ended: Mapping[str, int | None]
    """The exit code of each recorded session that a script polls, though the live one has ended."""
    hasty: Mapping[str, bool]
    """The scripts whose commands get more time, each with whether that is until they end."""

    @classmethod
    def of(
        cls, pairings: Sequence[Pairing], said: str, ended: Mapping[str, int | None], hasty: Mapping[str, bool]
    ) -> "Translation":
        """`pairings` end with the turn's own, after those of its conversation's other threads."""

        def changed(old: Sequence[str], new: Sequence[str]) -> dict[str, str]:
            return {before: after for before, after in zip(old, new, strict=False) if before != after}

        recorded, live = pairings[-1].recorded.key, pairings[-1].live.key
        handles = changed(recorded.handles, live.handles)
        fakes, swaps, cells = dict[str, str](), dict[str, str](), dict[str, str]()
        for pairing in pairings:
            handles |= pairing.sessions
            fakes |= pairing.fakes
            swaps |= pairing.swaps_for(said)
            cells |= pairing.cells
        lives = without_open_outputs(recorded.entries, live.entries)
        found = originals(recorded.entries, lives) or originals(
            unswapped(recorded.entries, pairings), unswapped(lives, pairings)
        )
        fakes |= {fake: original for fake, original in (found or {}).items() if fake != original}
        swaps = {old: new for old, new in swaps.items() if not any(fake in old or old in fake for fake in fakes)}
        typed = originals(recorded.prompts, live.prompts) or {}
        safe = {fake: text for fake, text in fakes.items() if values.is_plain_secret(text) or typed.get(fake) == text}
        return cls(changed(recorded.folders, live.folders), handles, fakes, safe, swaps, cells, ended, hasty)

    def __bool__(self) -> bool:
        return any(attrs.astuple(self, recurse=False))

    def __call__(self, text: str, is_code: bool) -> str:
        if is_code:
            text = waiting.with_time(text, self.hasty[text]) if text in self.hasty else text
            text = waiting.with_cells(waiting.without_polls_of(text, self.ended), self.cells)
        text = values.swapped(
            restored(moved(text, self.folders, is_code), self.fakes_in_code if is_code else self.fakes), self.values
        )
        return HANDLE.sub(lambda match: (match["lead"] or "") + self._live(handle_in(match)), text)

    def _live(self, handle: str) -> str:
        return self.handles.get(handle, handle)


@lru_cache(maxsize=4096)
def _relative(output: str, folders: tuple[str, ...]) -> str:
    return without_folders(output, folders, ".")
