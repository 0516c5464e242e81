"""One life of the service's proxy, seen from the process that starts it."""

import collections
import contextlib
import os
import re
import subprocess
import threading
from collections.abc import Callable
from functools import partial

import msgspec

from mitmcodex.channel.events import Event, Notice, Ready
from mitmcodex.channel.receiver import Receiver
from mitmcodex.protocol.text import printable
from mitmcodex.service import environment, files
from mitmcodex.service.settings import Settings

PATIENCE = 60
_STOP_PATIENCE = 20
_LONGEST_LINE = 16 * 1024
_ROUTINE = re.compile(r"client (dis)?connect$|server (dis)?connect |Loading script|listening at|toml:$|_base_url = ")


class ServiceProxy:
    def __init__(
        self,
        settings: Settings,
        log: Callable[[str], None] = lambda line: None,
        wake: Callable[[], None] = lambda: None,
        tell: Callable[[Notice], None] = lambda notice: None,
    ) -> None:
        """Start the proxy. `log` gets its output, and `wake` is called when it is ready or has ended.

        `notices` has those of its start, and `tell` gets the later ones.
        """
        self.ready: Ready | None = None
        self.notices: list[Notice] = []
        self.channel = Receiver(self._take)
        self._log, self._wake, self._tell = log, wake, tell
        self._tail: collections.deque[str] = collections.deque(maxlen=15)
        inherited = {name: value for name, value in os.environ.items() if not environment.is_carried(name)}
        self.process = subprocess.Popen(
            [settings.python, "-P", "-m", "mitmcodex.service.proxy_main"],
            cwd=files.folder(),
            env={**inherited, **settings.environment, **self.channel.variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._await_end, daemon=True).start()
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin:  # it has ended already, and its output says why
            self.process.stdin.write(msgspec.json.encode(settings))

    def stop(self) -> int:
        """Stop the proxy once it has finished its turns and files, and return its exit status."""
        status = self.channel.stop(self.process, _STOP_PATIENCE)
        self._reader.join(5)  # a program that a plugin started may still hold the pipe
        return status

    def last_words(self) -> str:
        """Return the end of its output, as indented lines to follow a sentence."""
        said = tuple(notice.text for notice in self.notices)
        return "".join(f"\n  {printable(line)}" for line in list(self._tail) if not line.endswith(said))

    def _take(self, event: Event) -> None:
        if isinstance(event, Notice):
            (self._tell if self.ready else self.notices.append)(event)
        elif isinstance(event, Ready):
            if not event.may_keep_text:
                self._log("codex_history is off, so the log of the turns is not kept.")
            self.ready = event
            self._wake()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in iter(partial(output.readline, _LONGEST_LINE), b""):
                text = line.decode(errors="replace").rstrip()
                if (self.ready is None or self.ready.may_keep_text) and not _ROUTINE.search(text):
                    self._tail.append(text)
                    self._log(text)

    def _await_end(self) -> None:
        self.process.wait()
        self._wake()
