"""The proxy's end of playback: it opens `codex_replay`, dials nothing, and fails at exit after a miss."""

import atexit
import logging
import os
import sys
from pathlib import Path

import attrs
from mitmproxy.exceptions import OptionsError
from mitmproxy.proxy import server_hooks

from mitmcodex.captures.record import CaptureError
from mitmcodex.mitm.files import flowfile
from mitmcodex.mitm.files.places import located
from mitmcodex.mitm.internals.builtin import is_exiting
from mitmcodex.mitm.options import PlaybackSettings
from mitmcodex.mitm.ui.log import say
from mitmcodex.playback.matching import Matcher
from mitmcodex.playback.upstream import Playback, recorded_turns


@attrs.define(eq=False)
class PlaybackAddon:
    name: str = "codex-playback"
    _playback: Playback | None = None
    _loaded: tuple[Path, Matcher] | None = None
    _misses: list[str] = attrs.field(factory=list)

    def follow(self, settings: PlaybackSettings | None) -> Playback | None:
        """The capture is read again only if it, or the way to match it, has changed."""
        if settings is None:
            self._playback = None
            return None
        wanted = settings.capture, settings.matcher
        if self._playback is None or self._loaded != wanted:
            self._playback, self._loaded = self._open(*wanted), wanted
        self._playback.paced, self._playback.patience = settings.paced, settings.patience
        return self._playback

    def server_connect(self, data: server_hooks.ServerConnectionHookData) -> None:
        if self._playback:  # other hosts, for a client that uses us as its forward proxy
            data.server.error = "With codex_replay nothing is dialled."

    def done(self) -> None:
        if self._playback and is_exiting():
            for line in self._playback.summary(self._misses):
                say(line, logging.WARNING if self._misses else logging.INFO)
        if self._misses and is_exiting():
            atexit.register(_exit_with_failure)  # exiting here would stop other addons from saving their files

    def _open(self, path: Path, matcher: Matcher) -> Playback:
        try:
            playback = Playback(
                matcher, list(recorded_turns(flowfile.read(located(path)), matcher)), on_miss=self._missed
            )
        except CaptureError as error:
            raise OptionsError(f"codex_replay: {error}") from None
        if not playback.turns:
            raise OptionsError(
                f"codex_replay: {path} holds no turn that a backend answered. Record one with -w or --record."
            )
        return playback

    def _missed(self, message: str) -> None:
        self._misses.append(message.partition("\n")[0])
        say(f"mitmcodex: replay miss: {message}", logging.WARNING)


def _exit_with_failure() -> None:
    """Python ignores `SystemExit` from an exit handler."""
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
