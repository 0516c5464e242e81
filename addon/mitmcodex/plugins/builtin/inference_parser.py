"""inference-parser: one JSON line for each turn."""

import datetime
import json
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import attrs
from cachetools import LRUCache

from mitmcodex.plugins import Action, Plugin, PluginError, Price, Response, Turn
from mitmcodex.plugins.builtin import audit_facts

VERSION = 1
_REMEMBERED_TURNS = 4096


class InferenceParser(Plugin):
    mode = "observe"  # a full disk is no reason to deny a turn
    timeout = 30.0  # the price table may have to load
    runs_in_replay = False

    def __init__(self, file: Path | None = None, prices: Mapping[str, Price] | None = None, text: bool = False) -> None:
        self._file, self._prices, self._with_text, self._lock = file, prices, text, threading.Lock()
        self._logged: LRUCache[int, bool] = LRUCache(_REMEMBERED_TURNS)
        try:
            if file and _holds_something_else(file):
                raise PluginError(f"{file} is not a log of this plugin's, and stays as it is. Give another file.")
            self._write("")
        except OSError as error:
            raise PluginError(
                f"cannot write to {file}: {error.strerror}. Give a file in a folder that exists."
            ) from None

    def on_audit(self, turn: Turn, response: Response) -> None:
        """Write the line. This is a plain `def`, so that the prices load in its thread and not on the event loop."""
        self._write(json.dumps(self._line(turn, response)) + "\n")

    def _line(self, turn: Turn, response: Response) -> audit_facts.Facts:
        started = datetime.datetime.fromtimestamp(response.started_at, datetime.UTC)
        cost, with_text = response.cost(self._prices), self._with_text
        ended = [audit_facts.of_action(action, with_text) for action in self._newly_ended(turn)]
        line = {
            "version": VERSION,
            "time": started.isoformat(timespec="milliseconds"),
            "thread": turn.thread,
            "response_id": response.id or None,
            "model": turn.model,
            "account": response.account,
            "outcome": response.outcome,
            "incremental": turn.incremental,
            "complete": turn.complete,
            "items": len(turn.items),
            "new_items": len(turn.new_items),
            "tokens": attrs.asdict(response.usage) if response.usage else None,
            "cost": None if cost is None else round(cost, 9),
            "tool_calls": [{"id": call.call_id, "name": call.name} for call in response.tool_calls],
            "first_output_seconds": response.first_output,
            "seconds": round(response.seconds, 3),
            "route": turn.route,
            "prompt": turn.prompt or None,
            "parent_thread": turn.parent_thread or None,
            "thread_kind": audit_facts.thread_kind(turn) or None,
            "project": turn.project or None,
            "folder": turn.folder or None,
            "error": audit_facts.error_of(response) or None,
            "attempts": [audit_facts.of_attempt(attempt) for attempt in response.attempts],
            "verdicts": [audit_facts.of_verdict(verdict, with_text) for verdict in response.verdicts],
            "actions": ended + audit_facts.of_denied_calls(response, with_text),
        }
        return line | {"error_message": response.error_message or None} if with_text else line

    def _newly_ended(self, turn: Turn) -> list[Action]:
        """Return the ended actions that no line has yet. A request that failed or was denied brings its own again."""
        ended = [action for action in turn.reported_actions if action.status != "running"]
        key = hash((turn.thread, turn.new_from, *(action.call_id for action in ended)))
        with self._lock:
            is_logged, self._logged[key] = key in self._logged, True
        return [] if is_logged else ended

    def _write(self, text: str) -> None:
        """Append to the log. The file is opened each time, so that it can be rotated."""
        with self._lock:
            if self._file is None:
                sys.stdout.write(text)
                sys.stdout.flush()
                return
            with open(
                self._file, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.write(text)


def _holds_something_else(path: Path) -> bool:
    """A name such as /dev/stderr stands for a stream, whichever file that goes to."""
    if not path.is_file() or path.is_relative_to("/dev"):
        return False
    with path.open("rb") as file:
        first = file.readline(65536).strip()
    return bool(first) and not first.startswith(b'{"version": ')
