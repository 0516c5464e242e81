"""How the fake backend counts tokens, and its prompt cache, which behaves as the real one does in Codex's rollouts."""

import itertools
import json
import re
import time
from collections.abc import Callable, Sequence

import attrs

from mitmcodex.protocol.jsontext import as_object, dumps
from mitmcodex.testing.replies import Json, text_of

_LEAST_CACHED = 1024
_USUAL_STEP = 128
_STEPS = {"gpt-5.4-mini": 512, "gpt-5.5": 512, "gpt-5.6": 1024}
_LIFETIME = 3600.0
_DROPS_REASONING = re.compile(r"gpt-5(\.[1-5])?(-|$)").match


@attrs.define
class PromptCache:
    """Four bytes make a token. A start that the account has sent or been given in the last hour is cached.

    It is cached from 1,024 tokens up, in its model's steps, and only under the same settings. The tools and
    instructions that open a request are shared between cache keys, so a thread's first turn is partly cached too.
    """

    clock: Callable[[], float] = time.monotonic
    _last_used: dict[int, float] = attrs.field(factory=dict)
    """For a hash of each start of a request, when it was last sent."""

    def usage(self, account: str | None, body: Json, output: Sequence[Json]) -> Json:
        """Count a request and its answer, and remember both."""
        model, now = str(body.get("model")), self.clock()
        asked = _as_read(body, model)
        sizes = [len(json.dumps(item, sort_keys=True)) for item in asked]
        starts = _starts(account, body, [*asked, *output])
        held = itertools.takewhile(lambda start: now - self._last_used.get(start, -1e18) < _LIFETIME, starts)
        step = next((step for name, step in _STEPS.items() if model.startswith(name)), _USUAL_STEP)
        cached = sum(sizes[: len(list(held))]) // 4 // step * step
        self._last_used |= dict.fromkeys(starts, now)
        tokens = {"input_tokens": sum(sizes) // 4, "output_tokens": len(dumps(output)) // 4}
        reasoning = sum(len(dumps(item)) for item in output if item.get("type") == "reasoning") // 4
        return tokens | {
            "input_tokens_details": {"cached_tokens": cached if cached >= _LEAST_CACHED else 0},
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": sum(tokens.values()),
        }


def _as_read(body: Json, model: str) -> list[Json]:
    """List what the model reads. Older ones do not get the reasoning from before the last prompt."""
    items: list[Json] = body["input"]
    if _DROPS_REASONING(model):
        prompt = max((place for place, item in enumerate(items) if item.get("role") == "user"), default=0)
        items = [item for place, item in enumerate(items) if place > prompt or item.get("type") != "reasoning"]
    return [{"role": "developer", name: body[name]} for name in ("tools", "instructions") if body.get(name)] + items


def _starts(account: str | None, body: Json, items: Sequence[Json]) -> list[int]:
    """Hash each start of the items by what it says, since Codex spells the model's items anew."""
    effort, verbosity = as_object(body.get("reasoning")).get("effort"), as_object(body.get("text")).get("verbosity")
    start = hash(repr((account, body.get("model"), body.get("service_tier"), effort, verbosity)))
    starts, key = [], None
    for item in items:
        if item.get("role") not in ("developer", "system"):
            key = body.get("prompt_cache_key")
        said = [item.get(name) for name in ("role", "call_id", "encrypted_content", "tools", "instructions")]
        starts.append(start := hash((start, repr((key, said)), text_of(item))))
    return starts
