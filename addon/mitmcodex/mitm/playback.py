"""Answer from a recording: the codex_replay option."""

import atexit
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Optional

import attrs
from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.proxy import server_hooks

from mitmcodex.captures.record import CapturedTurn, CaptureError
from mitmcodex.mitm import options
from mitmcodex.mitm.files import flowfile
from mitmcodex.mitm.services import Services
from mitmcodex.mitm.ui.log import say
from mitmcodex.playback.matching import Matcher, MatchKey
from mitmcodex.playback.upstream import Playback, RecordedTurn
from mitmcodex.secrets.fakes import masked

_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "codex_replay": (Optional[str], None, "Answer from this capture and from nothing else."),
    "codex_replay_ignore": (Sequence[str], [], "Regular expressions for text that may differ from the recording."),
    "codex_replay_strict": (bool, False, "Also match the model, settings, base prompt, tools, date and folder."),
    "codex_replay_pacing": (bool, False, "Send events at their recorded times, rather than at once."),
    "codex_replay_wait": (int, 10, "Seconds to wait for the client to steer or stop where it did in the recording."),
}
_LISTED = 20


@attrs.define(eq=False)
class PlaybackAddon:
    services: Services
    name: str = "codex-playback"
    _recording: Playback | None = None
    _loaded: tuple[str, Matcher] | None = None
    _misses: list[str] = attrs.field(factory=list)

    def load(self, loader: Loader) -> None:
        for name, (kind, default, text) in _OPTIONS.items():
            loader.add_option(name, kind, default, text)

    def configure(self, updated: set[str]) -> None:
        if _OPTIONS.keys() & updated:
            with options.explained(updated):
                self._read_options()

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        if self._recording:  # other hosts, for a client that uses us as its forward proxy
            data.server.error = "With codex_replay nothing is dialled."

    def done(self) -> None:
        if not ctx.master.should_exit.is_set():  # only a reload
            return
        if self._recording:
            for line in _summary(self._recording, self._misses):
                say(line, logging.WARNING if self._misses else logging.INFO)
        if self._misses:
            atexit.register(_exit_with_failure)  # exiting here would stop other addons from saving their files

    def _read_options(self) -> None:
        given = ctx.options
        if given.codex_replay is None:
            self._recording = self.services.recording = self._loaded = None
            return
        if not given.codex_replay.strip():  # as from an unset shell variable, which must not make the run a live one
            raise OptionsError("codex_replay is empty. Give a capture, or leave the option out.")
        if given.codex_replay_wait < 1:
            raise OptionsError(f"codex_replay_wait is {given.codex_replay_wait}. Give a number of seconds, 1 or more.")
        matcher = Matcher(given.codex_replay_strict, tuple(map(_pattern, given.codex_replay_ignore)))
        if self._recording is None or self._loaded != (given.codex_replay, matcher):
            self._recording = self.services.recording = self._open(Path(given.codex_replay).expanduser(), matcher)
            self._loaded = given.codex_replay, matcher
        self._recording.paced, self._recording.patience = given.codex_replay_pacing, given.codex_replay_wait

    def _open(self, path: Path, matcher: Matcher) -> Playback:
        try:
            recording = Playback(matcher, list(_recorded_turns(path, matcher)), on_miss=self._missed, mask=masked)
        except CaptureError as error:
            raise OptionsError(f"codex_replay: {error}") from None
        if not recording.turns:
            raise OptionsError(f"codex_replay: {path} holds no turn that a backend answered. Record one with -w.")
        return recording

    def _missed(self, message: str) -> None:
        self._misses.append(message.partition("\n")[0])
        say(f"mitmcodex: replay miss: {message}", logging.WARNING)


def _recorded_turns(path: Path, matcher: Matcher) -> Iterator[RecordedTurn]:
    for turn in flowfile.read(path):
        meta, route = turn.meta, turn.request.route
        stopped = meta.kind == "turn" and meta.outcome in ("interrupted", "cancelled")
        if _reached_backend(turn) and (turn.status or stopped):
            yield RecordedTurn(
                name=f"turn {meta.number} of thread {meta.thread or '-'}" if route.is_turn else route.name,
                route=route,
                model=turn.request.model,
                key=matcher.key(turn.request) if route.carries_text else MatchKey(()),
                status=turn.status or 200,
                headers=turn.response_headers,
                body=turn.response_body,
                stopped=stopped,
                pacing=meta.pacing,
            )


def _reached_backend(turn: CapturedTurn) -> bool:
    meta = turn.meta
    if meta.prewarm or (meta.kind == "turn" and not meta.complete and meta.socket):
        return False
    return bool(meta.attempts) or meta.outcome != "denied"


def _pattern(given: str) -> re.Pattern[str]:
    try:
        return re.compile(given)
    except re.error as error:
        raise OptionsError(f"codex_replay_ignore has {given!r}, which is not a regular expression: {error}.") from None


def _summary(recording: Playback, misses: list[str]) -> Iterator[str]:
    total, unused = len(recording.turns), recording.unused
    yield f"mitmcodex replay: {total - len(unused)} of {total} turns used, {len(unused)} unused, {len(misses)} missed"
    for label, lines in (("missed", misses), ("unused", unused)):
        yield from (f"  {label}: {line}" for line in lines[:_LISTED])
        if len(lines) > _LISTED:
            yield f"  {label}: {len(lines) - _LISTED} more"


def _exit_with_failure() -> None:
    """Python ignores `SystemExit` from an exit handler."""
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
