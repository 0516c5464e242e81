"""Record modes: which requests a cassette answers, and which go to the backend and are added to it."""

import tempfile
import weakref
from pathlib import Path

import attrs

from mitmcodex.accounts.pool import OwnLogin
from mitmcodex.accounts.retry import once
from mitmcodex.captures import saving, scrubbing
from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.captures.recording import lines
from mitmcodex.conversation.turn import ANSWERED, Turn
from mitmcodex.pipeline.answer import Answer
from mitmcodex.pipeline.interfaces import Detour, Send
from mitmcodex.playback.cassette import Cassette
from mitmcodex.playback.stable import without_replayed_reasoning
from mitmcodex.playback.upstream import Playback
from mitmcodex.playback.writing import written
from mitmcodex.protocol import errors
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.text import counted
from mitmcodex.secrets.scrubber import Scrubber


@attrs.define(eq=False, repr=False)
class Draft:
    """The turns that this proxy adds to a cassette. The file changes once, when the proxy ends."""

    path: Path
    adds: bool
    """Whether what the file has stays."""
    cassette: Cassette
    is_saved: bool = attrs.field(default=False, init=False)
    _scrubber: Scrubber = attrs.field(factory=Scrubber)

    def check(self) -> None:
        """Raise `CaptureError` if the cassette cannot be saved, before any tokens are spent."""
        if self.path.suffix.lower() != lines.SUFFIX:
            raise CaptureError(
                f"a cassette's name ends in {lines.SUFFIX}. Make one with `mitmcodex scrub IN OUT.jsonl`."
            )
        try:
            self._before()
            tempfile.TemporaryFile(dir=next(filter(Path.exists, self.path.resolve().parents))).close()
        except OSError as error:
            raise self._unwritable(error) from None

    def add(self, turn: Turn, captured: CapturedTurn) -> None:
        """Add a turn to the draft, unless it only failed to reach the backend or to log in."""
        failure = turn.failure
        is_ours = isinstance(failure, errors.ProxyFailure) and not isinstance(failure, errors.Denied)
        if not (failure and not turn.reply.received and (is_ours or failure.status == 401)):
            scrubbing.study([captured], self._scrubber)
            self.cassette.add(captured, turn.request)

    def save(self) -> str:
        """Write the cassette, and return a line that says what was done. Raises `CaptureError`."""
        turns = self.cassette.turns
        try:
            before = self._before()  # another proxy may have added to it
            has_answers = any(step.meta.outcome in (*ANSWERED, "denied", "incomplete") for step in turns)
            if not (has_answers or (self.cassette.has_calls and not turns) or (turns and not before)):
                return f"nothing was recorded in {self.path}" + (", since no turn got an answer." if turns else ".")
            with saving.replacing(self.path, saving.RECORDING, private=False) as file:
                file.writelines(written(self.cassette, self._scrubber, before if self.adds else b""))
        except OSError as error:
            raise self._unwritable(error) from None
        self.is_saved = True
        done = f"{'added' if self.adds and before else 'recorded'} {counted(len(turns), 'turn')}"
        failed = sum(step.meta.outcome == "failed" for step in turns)
        warning = f" {failed} failed, and will fail again in a replay." if failed else ""
        if cut := sum(step.meta.outcome == "cancelled" for step in turns):
            warning += f" {cut} did not end, and a replay expects the client to stop there too."
        return f"{done} {'to' if self.adds and before else 'in'} {self.path}.{warning} Read it before you commit it."

    def _before(self) -> bytes:
        saving.check(self.path, saving.RECORDING, append=self.adds)
        data = self.path.read_bytes() if self.path.exists() else b""
        return data if data.strip() else b""

    def _unwritable(self, error: OSError) -> CaptureError:
        return CaptureError(f"Cannot write {self.path}: {error.strerror or error}.")


@attrs.define(eq=False, repr=False)
class Deck:
    """Sends each turn to the playback or the backend. Without a draft none goes out; without a playback all do."""

    playback: Playback | None
    draft: Draft | None
    _replayed: weakref.WeakSet[Turn] = attrs.field(factory=weakref.WeakSet)

    def detour(self, turn: Turn) -> Detour | None:
        """Return the playback's detour for a turn, or None if the turn goes to the backend."""
        if self.playback is None or turn.prewarm:
            return None
        if self.draft is None or (turn.sent.route.carries_text and self.playback.holds(turn.sent)):
            self._replayed.add(turn)
            return Detour(self.playback, _AsRecorded())
        turn.rewrite(without_replayed_reasoning(turn.sent))
        return None

    def has_answered(self, turn: Turn) -> bool:
        return turn in self._replayed

    def add(self, turn: Turn, captured: CapturedTurn) -> None:
        """Add a turn that went to the backend to the draft. A denied one would be added again on every run."""
        if self.draft and not self.has_answered(turn) and (turn.attempts or not self.playback):
            self.draft.add(turn, captured)


class _AsRecorded(OwnLogin):
    """A payer that never retries, so that the client gets a recorded failure as it was."""

    async def respond(self, turn: Turn, own: Credentials, send: Send[Answer]) -> Answer:
        return await once(turn, turn.sent, own, send)
