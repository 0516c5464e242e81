"""inference-parser: one JSON line for each turn."""

import datetime
import json
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from mitmcodex.conversation.prices import cost as listed_cost
from mitmcodex.plugins.api import Plugin, PluginError
from mitmcodex.plugins.views import Response, TurnView

VERSION = 1

type _PerMillion = Annotated[float, msgspec.Meta(ge=0)]


class Price(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    input: _PerMillion
    output: _PerMillion
    cached: _PerMillion | None = None
    """For input that came from the prompt cache. The price of `input` if not given."""


class InferenceParser(Plugin):
    mode = "observe"  # a full disk is no reason to deny a turn
    runs_in_replay = False

    def __init__(self, file: Path | None = None, prices: Mapping[str, Price] | None = None) -> None:
        self._file, self._prices, self._lock = file, prices or {}, threading.Lock()
        try:
            self._write("")
        except OSError as error:
            raise PluginError(
                f"cannot write to {file}: {error.strerror}. Give a file in a folder that exists."
            ) from None

    def on_response(self, turn: TurnView, response: Response) -> None:
        """Write the line. This is a plain `def`, so that the prices load in its thread and not on the event loop."""
        self._write(json.dumps(self._line(turn, response)) + "\n")

    def _line(self, turn: TurnView, response: Response) -> dict[str, Any]:
        started = datetime.datetime.fromtimestamp(response.started_at, datetime.UTC)
        return {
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
            "cost": self._cost(turn, response),
            "tool_calls": [{"id": call.call_id, "name": call.name} for call in response.tool_calls],
            "first_output_seconds": response.first_output,
            "seconds": round(response.seconds, 3),
        }

    def _cost(self, turn: TurnView, response: Response) -> float | None:
        """Price the turn as `mitmcodex usage` does, unless the user has set a price for its model."""
        if (usage := response.usage) is None:
            return None
        if price := self._prices.get(turn.model):
            cached = price.input if price.cached is None else price.cached
            total = (usage.input - usage.cached) * price.input + usage.cached * cached + usage.output * price.output
            return round(total / 1_000_000, 9)
        cost = listed_cost(response.model or turn.model, response.started_at, usage, response.tier)
        return None if cost is None else round(cost, 9)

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
