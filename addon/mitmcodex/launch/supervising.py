"""Run a program in the foreground as a shell would: find it, pass signals on, and give its exit status."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import click

from mitmcodex.launch.batch_files import without_shell
from mitmcodex.launch.codex import find_codex
from mitmcodex.launch.programs import which
from mitmcodex.launch.proxy import RunProxy


class NotRunnable(click.ClickException):
    exit_code = 126


class NotFound(click.ClickException):
    exit_code = 127


def locate(name: str) -> str:
    """Return the path of a program. `which` also finds Windows' codex.cmd."""
    if found := which(name):
        return found
    if Path(name).name != name and Path(name).exists():
        return name  # starting it will say what is wrong with it
    if name == "codex" and (bundled := find_codex()):
        return str(bundled)
    raise NotFound(f"Found no program {name}. Install it, or give its whole path.")


def supervise(command: Sequence[str], variables: Mapping[str, str], proxy: RunProxy) -> int:
    """Run the command and return its status. From here on no signal ends this process, which must stop the proxy."""
    try:
        child = subprocess.Popen(without_shell(command), env={**os.environ, **variables})
    except OSError as error:
        raise NotRunnable(f"Cannot run {command[0]}: {error.strerror}.") from None
    # A terminal sends its keys' signals to the command too, and Codex takes a second Ctrl-C to mean "quit".
    has_keys = sys.platform == "win32" or any(map(os.isatty, (0, 1, 2)))
    for name in ("SIGINT", "SIGQUIT", "SIGBREAK", "SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):
            passes_on = name in ("SIGTERM", "SIGHUP") or not has_keys
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, (lambda number, _: child.send_signal(number)) if passes_on else lambda *_: None)
    if not has_keys:
        threading.Thread(target=_end_with, args=(proxy, child), daemon=True).start()
    return child.wait()


def _end_with(proxy: RunProxy, child: subprocess.Popen[bytes]) -> None:
    """End the command when the proxy ends. Codex would wait for ever, and nobody is there to press Ctrl-C."""
    proxy.process.wait()
    child.terminate()


def shell_status(status: int) -> int:
    return 128 - status if status < 0 else status


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replace this process with the command."""
    os.environ.update(variables)
    if sys.platform == "win32":  # where exec would give the prompt back at once
        signal.signal(signal.SIGINT, lambda *_: None)
        raise SystemExit(subprocess.call(command))
    os.execv(command[0], list(command))
