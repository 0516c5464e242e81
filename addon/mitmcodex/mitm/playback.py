"""The proxy's end of `codex_replay`: it opens the cassette, saves what was recorded, and fails at exit after a miss.

Most proxies play nothing back, so playback's own code is imported when a cassette is first opened.
"""

from __future__ import annotations

import atexit
import logging
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
from mitmproxy import ctx
from mitmproxy.exceptions import OptionsError
from mitmproxy.proxy import server_hooks

from mitmcodex.captures import history
from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.recording import lines
from mitmcodex.channel import sender
from mitmcodex.channel.events import Drift
from mitmcodex.mitm.files import flowfile
from mitmcodex.mitm.internals.builtin import is_exiting
from mitmcodex.mitm.options import PlaybackSettings
from mitmcodex.mitm.ui.log import notify, say
from mitmcodex.protocol.quoting import command_line
from mitmcodex.protocol.text import counted, one_line, printable
from mitmcodex.secrets.patterns import masked

if TYPE_CHECKING:
    from mitmcodex.playback.matching import Matcher
    from mitmcodex.playback.modes import Deck, Draft
    from mitmcodex.playback.recorded import RecordedTurn

_NAMED = 5
_KEPT = {"model", "stream", "text"}
"""The fields in a cassette for default matching."""
_PRIVATE_OPTION = re.compile(r"(codex_client_token=|codex_(?:upstream_proxy|opa_url)=(?=.*[@?])).+", re.DOTALL)


@attrs.define(eq=False)
class PlaybackAddon:
    name: str = "codex-playback"
    deck: Deck | None = None
    _loaded: tuple[Path, str, Matcher] | None = None
    _misses: list[str] = attrs.field(factory=list)
    _has_lost_turns: bool = False
    _is_running: bool = False
    _named_at_start: tuple[Path, str] | None = None
    _written: set[Path] = attrs.field(factory=set)
    """If the options come back to one of these, what was recorded stays."""

    def follow(self, settings: PlaybackSettings | None, timeout: float) -> Deck | None:
        """Return the deck for these settings. It is opened anew only if the file, mode or matching has changed."""
        wanted = (settings.capture, settings.mode, settings.matcher) if settings else None
        if wanted != self._loaded:
            try:
                deck = self._open(settings) if settings else None
            except CaptureError as error:
                raise OptionsError(printable(f"codex_replay: {error}")) from None
            if deck and self.deck and wanted and self._loaded and wanted[:2] == self._loaded[:2]:
                deck.draft = self.deck.draft
            else:
                self._save()
            self.deck, self._loaded = deck, wanted
        if settings and self.deck and (playback := self.deck.playback):
            playback.speed, playback.timeout = settings.speed, timeout
            playback.patience, playback.limit = settings.patience, settings.limit
        return self.deck

    def running(self) -> None:
        self._is_running = True

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        if self.deck and not self.deck.draft:  # other hosts, for a client that uses us as its forward proxy
            data.server.error = "With codex_replay nothing is dialled."

    def done(self) -> None:
        if not is_exiting():
            return
        if self.deck and self.deck.playback:
            for line in self.deck.playback.summary(self._misses):
                say(line, logging.WARNING if self._misses else logging.INFO)
            if drift := self.deck.playback.drift:
                notify(_drift_summary(drift))
        self._save()
        if self._misses or self._has_lost_turns:
            atexit.register(_exit_with_failure)  # exiting here would stop other addons from saving their files

    def _open(self, settings: PlaybackSettings) -> Deck:
        from mitmcodex.playback.modes import Deck
        from mitmcodex.playback.settings import combined, stored_in
        from mitmcodex.playback.upstream import Playback

        path = settings.capture
        stored = stored_in(source := flowfile.located(path))
        matcher = combined(stored, settings.matcher)
        draft = None if settings.mode == "none" else self._draft(settings, matcher)
        if draft:
            if not (settings.mode == "new" and path.exists() and path.read_bytes().strip()):
                return Deck(None, draft)
        elif path.suffix == lines.SUFFIX and not path.exists():
            raise CaptureError(f"there is no file {path}. To record it: {_command(path, 'once')}")
        turns, damage = _readable_turns(source, matcher, stored is not None)
        if damage and (draft or not turns):  # or else what it lacks would be paid for again
            raise CaptureError(damage)
        playback = Playback(matcher, turns, on_miss=self._missed, on_drift=_drifted)
        if not (playback.turns or draft):
            raise CaptureError(f"{path} holds no turn that a backend answered. Record one with -w or --record.")
        if path.suffix == lines.SUFFIX:
            playback.advice = f"To record it (all in place of new starts afresh):\n{_command(path, 'new')}"
        if matcher.strict and not any(turn.opening and turn.opening.fields.keys() - _KEPT for turn in playback.turns):
            playback.advice = f"It was saved without what a strict match compares (`scrub --full`). {playback.advice}"
        if damage:
            notify(f"mitmcodex: codex_replay: {damage}", logging.WARNING)
            playback.advice = damage
        return Deck(playback, draft)

    def _draft(self, settings: PlaybackSettings, matcher: Matcher) -> Draft:
        """Start the cassette to record. A name set after start-up replaces no file, since it may be half typed."""
        from mitmcodex.playback.cassette import Cassette
        from mitmcodex.playback.modes import Draft

        path = settings.capture
        draft = Draft(path, settings.mode == "new" or path in self._written, Cassette(matcher.strict, matcher=matcher))
        draft.check()
        if not self._is_running:
            self._named_at_start = path, settings.mode
        elif not draft.adds and path.exists() and (path, settings.mode) != self._named_at_start:
            raise CaptureError(f"{path} exists, and only a proxy that is starting replaces a cassette. Use new.")
        return draft

    def _save(self) -> None:
        if self.deck and (draft := self.deck.draft):
            try:
                notify(printable(history.CASSETTE + draft.save()))
                if draft.is_saved:
                    self._written.add(draft.path)
            except CaptureError as error:
                self._has_lost_turns = True
                notify(printable(f"{history.CASSETTE}{error}"), logging.WARNING)

    def _missed(self, message: str) -> None:
        self._misses.append(message.partition("\n")[0])
        say(f"mitmcodex: replay miss: {message}", logging.WARNING)


def _drifted(drift: Drift) -> None:
    from mitmcodex.playback.misses import diff_of

    sender.send(drift)
    say(printable(f"mitmcodex: replay drift: `{drift.action}` printed something else:\n{diff_of(drift)}"))


def _drift_summary(drift: list[Drift]) -> str:
    names = ", ".join(f"`{one_line(each.action, 40)}`" for each in drift[:_NAMED]) + ", ..." * (len(drift) > _NAMED)
    how = "The proxy's log has each difference, under `replay drift`. To see it under `run`, add --log FILE."
    return f"mitmcodex replay: {counted(len(drift), 'output')} differed from the recording: {names}. {how}"


def _readable_turns(path: Path, matcher: Matcher, has_settings: bool) -> tuple[list[RecordedTurn], str]:
    """Return the turns that can be read, and what is wrong with the file."""
    from mitmcodex.playback.recorded import recorded_turns

    turns: list[RecordedTurn] = []
    problems: list[str] = []
    try:
        turns.extend(recorded_turns(flowfile.read(path, warn=problems.append), matcher, has_settings=has_settings))
    except CaptureError as error:
        problems.append(str(error))
    return turns, " ".join(problems)


def _command(path: Path, mode: str) -> str:
    """Return the command that records the cassette in this mode: the starter's own, if it passed one on."""
    if start := os.environ.get(history.RECORDS_AGAIN):
        words = shlex.split(start.replace("{mode}", mode, 1))
        if "--" in words and (ctx.options.codex_plugins or ctx.options.codex_plugin_config):
            words[words.index("--") + 1 :] = ["COMMAND"]  # its prompt may hold what a guard took out
        return masked(command_line(_PRIVATE_OPTION.sub(r"\1...", word) for word in words))
    return f"mitmcodex run --cassette {command_line([str(path)])} --record-mode {mode} -- COMMAND"


def _exit_with_failure() -> None:
    """Exit with status 1 from an exit handler, where Python ignores `SystemExit`."""
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
