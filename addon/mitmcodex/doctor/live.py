"""`doctor --live`: one tiny conversation with the real backend over each transport.

The report is fit to paste in public. It has figures and our own words, and none of the backend's or the user's.
"""

import contextlib
import json
import statistics
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
import httpx

from mitmcodex.channel.events import Relayed
from mitmcodex.doctor import Note
from mitmcodex.doctor.logs import cause_of
from mitmcodex.launch.proxy import RunProxy
from mitmcodex.launch.route import CodexRoute
from mitmcodex.launch.set_options import by_name, hand_over
from mitmcodex.protocol import errors, events
from mitmcodex.protocol.headers import TURN_METADATA
from mitmcodex.protocol.jsontext import as_list, as_object, as_text, peek
from mitmcodex.protocol.quota import number
from mitmcodex.service import inheriting
from mitmcodex.testing.client import Exchange, HandshakeRefused, ScriptedClient

TRANSPORTS = ("bridge", "relay", "decline")
"""Of two that do equally well, the earlier is the better choice."""
_TURNS = 3
_MODEL = "gpt-5.5"
_PATIENCE = 60
# The backend caches nothing below 1,024 tokens.
_PADDING = " ".join(f"Line {line} only fills the prompt cache." for line in range(150))
NOTICE = f"This spends a little of your pool's quota: {_TURNS * len(TRANSPORTS)} requests of about 1,500 tokens each."

_DEFAULTS = ("codex_reconnect=5", f"codex_timeout={_PATIENCE}", "codex_history=off")
# Whatever config.yaml says, the backend answers, the pool pays, and these turns go into no capture of the user's.
_FIXED = ("codex_pool=true", "codex_replay", "codex_record_mode=none", "codex_client_token", "codex_record", "hardump=")
_OF_THE_SERVICE = ("codex_accounts", "codex_upstream", "codex_api_upstream", "codex_token_url")
"""While `mitmcodex on` has options that start so, they say who pays here too, and where the logins go."""


@attrs.define
class TransportTrial:
    transport: str
    failure: str | None = None
    first_output: list[float] = attrs.field(factory=list)
    """Seconds, for each turn."""
    input_tokens: int = 0
    cached_tokens: int = 0
    """Both leave out the first turn, which finds nothing in the cache."""

    @property
    def wait(self) -> float:
        """The median seconds to the first output, without the first turn, which also opens the connection."""
        return statistics.median(self.first_output[1:])

    @property
    def cached_share(self) -> float:
        return self.cached_tokens / (self.input_tokens or 1)

    def beats(self, other: "TransportTrial") -> bool:
        """Whether this did better than `other` by more than chance. Cache hits save quota, so they count first."""
        if abs(gain := self.cached_share - other.cached_share) > 0.25:
            return gain > 0
        return other.wait - self.wait > max(0.3, other.wait / 4)

    @property
    def note(self) -> Note:
        if self.failure:
            return Note("problem" if self.transport == TRANSPORTS[0] else "warning", f"It fails: {self.failure}.")
        speed = f"First output after {self.first_output[0]:.2f} s, then {self.wait:.2f} s"
        cache = f"Cached: {self.cached_tokens:,} of {self.input_tokens:,} later input tokens ({self.cached_share:.0%})"
        return Note("ok", f"It works. {speed}. {cache}.")


def trials(options: Sequence[str], model: str | None) -> Iterator[TransportTrial]:
    session = str(uuid.uuid4())  # which keeps all three on one account
    folder = json.dumps({"workspaces": {str(Path.cwd()): {}}})  # so that an account bound to it may serve
    headers = {"session-id": session, TURN_METADATA: folder}
    for transport in TRANSPORTS:
        with _proxy(options, transport) as proxy:
            model = model or _choose_model(proxy)
            trial = TransportTrial(transport)
            try:
                with ScriptedClient(f"{proxy.url}/v1", headers, model=model, timeout=90) as client:
                    _converse(client, trial)
            except (OSError, httpx.HTTPError, HandshakeRefused):
                trial.failure = "the proxy gave no answer"
        if not trial.failure and transport == "relay" and not _stayed_on_socket(proxy):
            trial.failure = "the backend took no WebSocket, so the turns went over HTTPS"
        yield trial


def _stayed_on_socket(proxy: RunProxy) -> bool:
    return [event.is_on_socket for event in proxy.channel.events if isinstance(event, Relayed)] == [True]


def choice(tried: Sequence[TransportTrial]) -> TransportTrial | None:
    best = None
    for trial in tried:
        if not trial.failure and (best is None or trial.beats(best)):
            best = trial
    return best


def advice(best: TransportTrial | None) -> Note:
    if best is None:
        return Note("problem", "No transport works. See `mitmcodex accounts list`, and logs/ in the state folder.")
    if best.transport == TRANSPORTS[0]:
        return Note("ok", f"Keep the default, {best.transport}. No other did clearly better.")
    return Note("ok", f"Use --set codex_websockets={best.transport}. It did best here.")


@contextlib.contextmanager
def _proxy(options: Sequence[str], transport: str) -> Iterator[RunProxy]:
    settings = by_name(_DEFAULTS) | by_name(options) | by_name([*_FIXED, f"codex_websockets={transport}"])
    arguments = [f"--set={spec}" for specs in settings.values() for spec in specs]
    inherited = [spec for spec in inheriting.for_codex(settings).specs if spec.startswith(_OF_THE_SERVICE)]
    proxy = RunProxy(arguments, "", None, {**CodexRoute().variables.all, **hand_over(inherited)})
    try:
        if not proxy.wait_until_ready().wants_side_requests:
            raise click.ClickException("--live needs an account in the pool. Add one with `mitmcodex accounts add`.")
        yield proxy
    finally:
        proxy.stop()


def _choose_model(proxy: RunProxy) -> str:
    """Return a model that takes a plain request, or the backend's first if it no longer lists that one."""
    listed: list[str] = []
    with contextlib.suppress(httpx.HTTPError):
        listing = peek(httpx.get(f"{proxy.url}/v1/models", trust_env=False, timeout=_PATIENCE).content)
        listed = [name for entry in as_list(listing.get("data")) if (name := as_text(as_object(entry).get("id")))]
    return _MODEL if _MODEL in listed or not listed else listed[0]


def _converse(client: ScriptedClient, trial: TransportTrial) -> None:
    # The thread's id comes first, so that no transport finds another's prompt in the cache.
    history = [{**client.user(f"Connection test {client.thread}. {_PADDING}"), "role": "developer"}]
    held = 0
    for turn in range(_TURNS):
        history.append(client.user("Answer with the one word OK."))
        exchange, wait = _ask(client, history if trial.transport == "decline" else history[held:], trial.transport)
        if exchange.last.get("type") != events.COMPLETED or not exchange.text:
            trial.failure = f"{_cause(exchange)}, in turn {turn + 1}"
            return
        history += [{name: value for name, value in item.items() if name != "status"} for item in exchange.items]
        held = len(history)
        trial.first_output.append(wait)
        if turn:
            usage = as_object(exchange.last["response"].get("usage"))
            trial.input_tokens += int(number(usage.get("input_tokens")) or 0)
            trial.cached_tokens += int(number(as_object(usage.get("input_tokens_details")).get("cached_tokens")) or 0)


def _ask(client: ScriptedClient, items: Sequence[dict[str, Any]], transport: str) -> tuple[Exchange, float]:
    fields = {"reasoning": {"effort": "low"}, "include": ["reasoning.encrypted_content"]}
    start = time.monotonic()
    exchange = client.post(items, **fields) if transport == "decline" else client.create(items, **fields)
    arrivals = zip(exchange.types, exchange.times, strict=True)
    return exchange, next((at for kind, at in arrivals if kind not in events.OPENING), start) - start


def _cause(exchange: Exchange) -> str:
    if not exchange.error:
        return "an empty or unfinished answer"
    status = exchange.last.get("status", exchange.status)
    text = f"{exchange.error} {f'status {status}' * (status != 200)}"
    if "mitmcodex: no account" in text and "has the model" not in text:
        return "no account can serve here (see `mitmcodex accounts explain`)"
    if "model" in text and ("not supported" in text or "not_found" in text):
        return "the account lacks this model (name another with --model)"
    return "the backend cannot be reached" if errors.UNREACHABLE in text else cause_of(text)
