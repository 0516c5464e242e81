"""Write each turn, as it ends, to `codex_record` and to the history.

An ordinary turn is written at once, before its client has the ending. One that brings megabytes goes to a thread, and
while that works the turns behind it queue there too, so that the order holds.
"""

import itertools
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import attrs
from mitmproxy import ctx, http
from mitmproxy.exceptions import OptionsError

from mitmcodex.captures import history, saving
from mitmcodex.captures.bodies import SplitBody
from mitmcodex.captures.history_writer import HistoryWriter
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.captures.record import CapturedTurn, recorded_events
from mitmcodex.captures.recording.appending import RecordingFile
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.files.places import files_in_use, history_folder
from mitmcodex.mitm.flows import forwardable
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.internals.saved_flows import SavedFlows
from mitmcodex.mitm.options import Settings
from mitmcodex.mitm.playback import PlaybackAddon
from mitmcodex.mitm.serve.sibling_bodies import may_bring_a_credential
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.text import printable, size_text

_LARGE = 256 * 1024
_ROOM = 1024**3


@attrs.define(eq=False, repr=False)
class _Target:
    file: RecordingFile | HistoryWriter
    described: str
    has_warned: bool = False

    def write(self, turn: CapturedTurn) -> None:
        try:
            self.file.write(turn)
        except Exception as error:  # whatever it is, it must not fail the turn
            if not self.has_warned:
                self.has_warned = True
                reason = getattr(error, "strerror", None) or error
                say(
                    printable(f"{history.CANNOT_WRITE}{self.described}: {reason}. Turns go on, and it lacks them."),
                    logging.WARNING,
                )


@attrs.define(eq=False, repr=False)
class Recorder:
    _playback: PlaybackAddon
    name: str = "codex-recorder"
    addons: list[object] = attrs.field(factory=lambda: [SavedFlows(files_in_use)])
    _is_running: bool = False
    _given: str | None = None
    _recording: _Target | None = None
    _history: _Target | None = None
    _worker: ThreadPoolExecutor = attrs.field(factory=lambda: ThreadPoolExecutor(1, "mitmcodex-recorder"))
    _queued: Future[None] | None = None

    def follow(self, settings: Settings) -> None:
        """Raises `OptionsError`."""
        self._drain()
        _refuse_shared_file()
        if settings.record != self._given:
            before, self._recording = self._recording, None
            self._given = None
            if before:
                before.file.close()
            self._recording = _open(settings.record, self._is_running) if settings.record is not None else None
            self._given = settings.record
        cap = settings.history if os.environ.get(history.WANTED) and not settings.playback else None
        if cap and self._history and isinstance(self._history.file, HistoryWriter):
            # mitmweb applies every keystroke, and on the way from 1g to 10g the cap is one byte.
            self._history.file.cap = max(cap, self._history.file.cap) if self._is_running else cap
        elif cap:
            if self._is_running:  # nor may the way from off to 10g cost what is there
                cap = max(cap, sum(session.size for session in history.sessions(history_folder())) + _ROOM)
            self._history = _Target(HistoryWriter(history_folder(), cap), f"the history in {history_folder()}")
        elif self._history:
            self._history.file.close()
            self._history = None

    def add(self, turn: Turn, flow: http.HTTPFlow, known: TurnMetadata) -> Future[None] | None:
        """Write a turn whose flow has its final response. Returns the write, if that is still under way."""
        deck = self._playback.deck
        is_replayed = deck and deck.has_answered(turn)  # `usage` would count it as spent
        targets = [target for target in (self._recording, None if is_replayed else self._history) if target]
        if not (targets or (deck and deck.draft)) or may_bring_a_credential(turn.request.route):
            return None
        captured = _captured(turn, flow, known)
        if deck:
            deck.add(turn, captured)

        def write() -> None:
            for target in targets:
                target.write(captured)

        is_large = len(turn.frame) + turn.reply.size > _LARGE
        if is_large or (self._queued and not self._queued.done()):
            self._queued = self._worker.submit(write)
            return self._queued
        write()
        return None

    def running(self) -> None:
        self._is_running = True
        try:
            _refuse_shared_file()  # the -w of `run` is known only now
        except OptionsError as error:
            say(f"mitmcodex: {error}", logging.ERROR)
        if self._history and isinstance(kept := self._history.file, HistoryWriter):
            where = f"{kept.folder}, up to {size_text(kept.cap)}"
            say(printable(f"{history.KEEPS}{where}. To keep none, add --set codex_history=off."))

    def done(self) -> None:
        if builtin.is_exiting():
            self._drain()
            for target in filter(None, (self._recording, self._history)):
                target.file.close()
            self._recording = self._history = None

    def _drain(self) -> None:
        if self._queued:
            self._queued.result()


def _captured(turn: Turn, flow: http.HTTPFlow, known: TurnMetadata) -> CapturedTurn:
    """The headers are the flow's, which have no credentials. The rest is the turn's, which is parsed already."""
    request, response, sent = flow.request, flow.response, turn.sent
    is_rebuilt = turn.socket and not known.edited
    status = response.status_code if response else None
    events = recorded_events(turn) if status == 200 and known.kind == "turn" else None
    return CapturedTurn(
        meta=known,
        started_at=request.timestamp_start,
        method=request.method,
        url=printable(request.url),
        headers=forwardable(request),
        body=SplitBody.of(sent, sent.body, is_ours=True) if is_rebuilt else sent,
        status=status,
        response_headers=forwardable(response) if response else {},
        response_body=events or (response and response.raw_content) or b"",
        resent=flow.is_replay == "request",
    )


def _open(given: str, is_running: bool) -> _Target:
    """A name that comes while the proxy runs may be half typed, so it empties no file and makes no folder."""
    if not given.removeprefix("+").strip():  # as from an unset shell variable
        raise OptionsError("codex_record is empty. Give a file, or leave the option out.")
    try:
        path = Path(given.removeprefix("+")).expanduser()
        if path.suffix in (".gz", ".zst"):
            raise OSError("a recording is written as plain text. Compress it afterwards")
        if is_running and not path.parent.is_dir():
            raise OSError(f"there is no folder {path.parent}")
        return _Target(RecordingFile(path, append=is_running or given.startswith("+")), f"the recording {path}")
    except (OSError, RuntimeError, Unreadable) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptionsError(printable(f"codex_record cannot write {given.removeprefix('+')}: {reason}.")) from None


def _refuse_shared_file() -> None:
    files = files_in_use()
    writers = ["codex_record"] + ["codex_replay"] * (ctx.options.codex_record_mode != "none")
    for writer, name in itertools.permutations(files, 2):
        if writer in writers and saving.is_same(files[writer], files[name]):
            raise OptionsError(f"{writer} would write over the capture in {name}. Give it another file.")
