"""Write each turn, as it ends, to `codex_record` and to the history.

An ordinary turn is written at once, before its client has the ending. One that brings megabytes goes to a thread, and
while that works the turns behind it queue there too, so that the order holds.
"""

import contextlib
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
from mitmcodex.captures.history import history_folder
from mitmcodex.captures.history_writer import HistoryWriter
from mitmcodex.captures.metadata import TurnMetadata, Unreadable
from mitmcodex.captures.record import CapturedTurn, recorded_events
from mitmcodex.captures.recording.appending import RecordingFile
from mitmcodex.conversation.turn import Turn
from mitmcodex.mitm.flows import forwardable
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.internals.saved_flows import SavedFlows
from mitmcodex.mitm.options import Settings
from mitmcodex.mitm.playback import PlaybackAddon
from mitmcodex.mitm.serve.sibling_bodies import may_bring_a_credential
from mitmcodex.mitm.ui.log import notify
from mitmcodex.protocol.text import printable, size_text

_LARGE = 256 * 1024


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
                line = f"{history.CANNOT_WRITE}{self.described}: {reason}. Turns go on, and it lacks them."
                notify(printable(line), logging.WARNING)


@attrs.define(eq=False, repr=False)
class Recorder:
    _playback: PlaybackAddon
    name: str = "codex-recorder"
    addons: list[object] = attrs.field(factory=lambda: [SavedFlows(_files_in_use)])
    _is_running: bool = False
    _record_spec: str | None = None
    _recording: _Target | None = None
    _history: _Target | None = None
    _asked_cap: int | None = None
    _worker: ThreadPoolExecutor = attrs.field(factory=lambda: ThreadPoolExecutor(1, "mitmcodex-recorder"))
    _queued: Future[None] | None = None

    def follow(self, settings: Settings) -> None:
        """Open and close the recording and the history as the settings say. Raises `OptionsError`."""
        self._drain()
        _refuse_shared_file()
        if settings.record != self._record_spec:
            before, self._recording = self._recording, None
            self._record_spec = None
            if before:
                before.file.close()
            self._recording = _open(settings.record, self._is_running) if settings.record is not None else None
            self._record_spec = settings.record
        is_wanted = os.environ.get(history.WANTED) and settings.keeps_history and not settings.playback
        before_history = self._history, self._asked_cap
        self._asked_cap = settings.history_cap
        if is_wanted and not self._history:
            writer = HistoryWriter(history_folder(), lambda line: notify(line, logging.WARNING, "deletions"))
            self._history = _Target(writer, f"the history in {writer.folder}")
        elif self._history and not is_wanted:
            self._history.file.close()
            self._history = None
        if self._is_running and (self._history, self._asked_cap) != before_history:
            self._settle_cap(may_lower=False)  # mitmweb applies every keystroke, and 1g lies between 10g and 15g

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
        is_starting, self._is_running = not self._is_running, True
        if is_starting and not builtin.has_startup_errors():
            self._settle_cap(may_lower=True)

    def _settle_cap(self, *, may_lower: bool) -> None:
        """Store the cap that the user asked for, if any, and say what is kept."""
        if not (self._history and isinstance(kept := self._history.file, HistoryWriter)):
            return
        try:
            if not (self._asked_cap and may_lower):
                kept.read_cap()
            if self._asked_cap:
                kept.set_cap(self._asked_cap if may_lower else max(self._asked_cap, kept.cap))
            limit = f"up to {size_text(kept.cap)}"
        except Unreadable as error:
            limit = f"and deletes none, since {error}"
        except OSError as error:
            limit = f"but cannot store the new cap there: {error.strerror or error}"
        notify(printable(f"{history.KEEPS}{kept.folder}, {limit}. To keep none, add --set codex_history=off."))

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
    """Return a turn's record. Its headers come from the flow, where they have no credentials."""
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


def _open(spec: str, is_running: bool) -> _Target:
    """Open `codex_record`. A name set while the proxy runs may be half typed, so it only appends."""
    if not spec.removeprefix("+").strip():  # as from an unset shell variable
        raise OptionsError("codex_record is empty. Give a file, or leave the option out.")
    try:
        path = Path(spec.removeprefix("+")).expanduser()
        if path.suffix in (".gz", ".zst"):
            raise OSError("a recording is written as plain text. Compress it afterwards")
        if is_running and not path.parent.is_dir():
            raise OSError(f"there is no folder {path.parent}")
        return _Target(RecordingFile(path, append=is_running or spec.startswith("+")), f"the recording {path}")
    except (OSError, RuntimeError, Unreadable) as error:
        reason = getattr(error, "strerror", None) or error
        raise OptionsError(printable(f"codex_record cannot write {spec.removeprefix('+')}: {reason}.")) from None


def _files_in_use() -> dict[str, Path]:
    """Return the captures that the proxy reads or writes, by the option that names each."""
    options = ctx.options
    names = {
        "codex_record": (options.codex_record or "").removeprefix("+"),
        "codex_replay": options.codex_replay,
        "-r": options.rfile,
        "-w": (options.save_stream_file or "").removeprefix("+"),
        **{f"-C {name}": name for name in options.client_replay},
        **{f"-S {name}": name for name in options.server_replay},
    }
    files = {}
    for option, name in names.items():
        with contextlib.suppress(RuntimeError):  # no such user
            if name:  # an id stays as it is, since no output replaces the history or a rollout
                files[option] = Path(name).expanduser()
    return files


def _refuse_shared_file() -> None:
    files = _files_in_use()
    writers = ["codex_record"] + ["codex_replay"] * (ctx.options.codex_record_mode != "none")
    for writer, name in itertools.permutations(files, 2):
        if writer in writers and saving.is_same(files[writer], files[name]):
            raise OptionsError(f"{writer} would write over the capture in {name}. Give it another file.")
