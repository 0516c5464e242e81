"""Show Codex the pool where it would see one account: in its model list, and in a window that is nearly full.

Codex asks to switch to a smaller model when a window reaches 90%. From there on, the window is shown less what the
other accounts have left. The account's own figures travel along under `OWN_FIGURES`, for the pool and for captures.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mitmcodex.pipeline.answer import Answer
from mitmcodex.protocol import events, jsontext
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.jsontext import as_list, as_object, as_text, peek
from mitmcodex.protocol.quota import OWN_FIGURES, number

type Spare = Callable[[], float]
"""Gives the included quota of the other accounts, in percent of one account's."""

_NEARLY_FULL = 89.5  # Codex rounds
_PERCENT_HEADERS = ("x-codex-primary-used-percent", "x-codex-secondary-used-percent")


def show_in_answer(answer: Answer, spare: Spare) -> None:
    headers, edit = answer.headers, answer.edit
    shown = {name: str(used) for name in _PERCENT_HEADERS if (used := _lowered(headers.get(name), spare)) is not None}
    if shown:
        answer.headers = {**headers, **shown, OWN_FIGURES: json.dumps({name: headers[name] for name in shown})}
    answer.edit = lambda batch: [_event(e, spare) if e.type == events.RATE_LIMITS else e for e in edit(batch)]


def usage(body: bytes, spare: Spare) -> bytes:
    """Lower the nearly full windows in the usage route's reply."""
    reply = peek(body)
    own = as_object(reply.get("rate_limit"))
    shown = _windows(own, spare)
    return body if shown == own else jsontext.dumps({**reply, "rate_limit": shown})


def models_in(body: bytes) -> dict[str, dict[str, Any]]:
    """Return the entries of a model list, by their slugs."""
    entries = map(as_object, as_list(peek(body).get("models")))
    return {slug: entry for entry in entries if (slug := as_text(entry.get("slug")))}


def models(bodies: Sequence[bytes]) -> bytes:
    """Merge model lists: the first, plus each model that it lacks or hides and another offers."""
    merged = dict(first := models_in(bodies[0]))
    for body in bodies[1:]:
        for slug, entry in models_in(body).items():
            if slug not in merged or entry.get("visibility") == "list" != merged[slug].get("visibility"):
                merged[slug] = entry
    return bodies[0] if merged == first else jsontext.dumps({**peek(bodies[0]), "models": list(merged.values())})


def _event(event: Event, spare: Spare) -> Event:
    fields = event.json()
    own = as_object(fields.get("rate_limits"))
    shown = _windows(own, spare)
    return (
        event if shown == own else Event(event.type, jsontext.dumps({**fields, "rate_limits": shown, OWN_FIGURES: own}))
    )


def _windows(limit: Mapping[str, Any], spare: Spare) -> dict[str, Any]:
    shown = dict(limit)
    for slot, window in limit.items():
        if (used := _lowered(as_object(window).get("used_percent"), spare)) is not None:
            shown[slot] = {**window, "used_percent": used}
    return shown


def _lowered(percent: object, spare: Spare) -> int | None:
    """Return a nearly full percentage less the spare quota, as the integer that Codex needs. None leaves it as is."""
    used = number(percent) or 0.0
    return int(max(0.0, used - room)) if used >= _NEARLY_FULL and (room := spare()) else None
