"""Every option: its declaration, and the checked settings that the rest of the addon works from."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, Optional
from urllib.parse import urlsplit

import attrs
from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError
from mitmproxy.options import Options

from mitmcodex.accounts.refresh import TOKEN_URL
from mitmcodex.launch import set_options
from mitmcodex.mitm.internals import config
from mitmcodex.mitm.internals.builtin import parse_size
from mitmcodex.playback.matching import Matcher
from mitmcodex.protocol.addresses import host_of
from mitmcodex.protocol.limits import Limits
from mitmcodex.protocol.routes import Backends
from mitmcodex.upstream.network import Network

_CHOICES = {"codex_websockets": ("bridge", "relay", "decline"), "codex_record_mode": ("none", "once", "new", "all")}
_OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "codex_upstream": (str, Backends().chatgpt, "Where ChatGPT logins go. Sibling routes derive from it."),
    "codex_api_upstream": (str, Backends().api, "Where API keys go."),
    "codex_token_url": (str, TOKEN_URL, "Where the pool's tokens are refreshed."),
    "codex_hosts": (Sequence[str], ["chatgpt.com", "api.openai.com"], "Hosts taken over in forward-proxy use."),
    "codex_websockets": (str, "bridge", "What Codex's WebSocket gets: bridge, relay or decline."),
    "codex_pool": (bool, True, "Use the account pool. If false, or if it is empty, the client's own login is used."),
    "codex_accounts": (Sequence[str], [], "Only these accounts of the pool may serve."),
    "codex_client_token": (Optional[str], None, "Clients must send this as a bearer token or in x-mitmcodex-token."),
    "codex_upstream_proxy": (Optional[str], None, "An HTTP or SOCKS5 proxy for the upstreams and the token server."),
    "codex_upstream_ca": (Optional[str], None, "A file of extra CA certificates to trust upstream."),
    "codex_max_body": (str, "128m", "The largest frame or request, after decompression and after rebuilding."),
    "codex_max_event": (str, "64m", "The largest event from the backend. A response may be four times that."),
    "codex_max_transcripts": (str, "1g", "The most history that all open sockets may hold together."),
    "codex_keepalive": (int, 10, "Seconds of silence in a turn before the client gets a keepalive event."),
    "codex_timeout": (int, 300, "Seconds of silence from the backend before a turn fails."),
    "codex_reconnect": (int, 900, "Seconds to keep dialling a backend that cannot be reached."),
    "codex_drain": (int, 30, "Seconds that running turns get to finish when the proxy stops. 0 cuts them at once."),
    "codex_record": (Optional[str], None, "Write a recording to this file. +FILE appends."),
    "codex_history": (
        Optional[str],
        None,
        "A new cap for the history of `run` and `serve`, such as 10g. Or off, for now.",
    ),
    "codex_delta_hooks": (bool, False, "Run the websocket_message hook for delta events too. This is slow."),
    "codex_keep": (str, "128m", "How much of Codex's finished flows the UIs keep: a size, or all. Marked flows stay."),
    "codex_plugins": (Sequence[str], [], "Plugins to run, in order: built-in names, module:Class, or .py files."),
    "codex_plugin_config": (Optional[str], None, "A TOML file with a table of settings for each plugin to run."),
    "codex_opa_url": (Optional[str], None, "The full data URL of an OPA rule or package. Turns the opa plugin on."),
    "codex_budget": (Sequence[str], [], "The most that one prompt may use: tokens as 2M, or dollars as $5."),
    "codex_replay": (
        Optional[str],
        None,
        "Answer from this capture, and unless codex_record_mode says so, dial nothing.",
    ),
    "codex_record_mode": (str, "none", "What codex_replay's cassette records: none, once, new or all."),
    "codex_replay_ignore": (Sequence[str], [], "Regular expressions for text that may differ from the recording."),
    "codex_replay_outputs": (
        Optional[str],
        None,
        "How much of a tool's output must be as recorded: status (the default, unless the cassette says text) or text.",
    ),
    "codex_replay_strict": (bool, False, "Also match the model, settings, base prompt, tools, date and folder."),
    "codex_replay_speed": (Optional[str], None, "Send events this many times as fast as recorded, such as 0.5 or 10."),
    "codex_replay_timeout": (int, 120, "Seconds to wait for a command or a subagent that had ended in the recording."),
    "codex_replay_wait": (int, 10, "Seconds to wait for the client to steer or stop where it did in the recording."),
}
NAMES = frozenset(_OPTIONS)
PLUGIN_NAMES = ("codex_plugins", "codex_plugin_config", "codex_opa_url", "codex_budget")
_OFF_WHEN_ABSENT = {"codex_client_token": "a token", "codex_plugin_config": "a file", "codex_replay": "a capture"}


@attrs.frozen
class PlaybackSettings:
    capture: Path
    matcher: Matcher
    mode: str
    """`once` on a file that exists reads as `none`."""
    speed: float | None
    patience: int
    limit: int


@attrs.frozen
class Settings:
    backends: Backends
    token_url: str
    hosts: frozenset[str]
    websockets: Literal["bridge", "relay", "decline"]
    pool: bool
    accounts: Sequence[str]
    client_token: str | None = attrs.field(repr=False)
    network: Network
    limits: Limits
    keepalive: int
    timeout: int
    reconnect: int
    record: str | None
    keeps_history: bool
    history_cap: int | None
    """None leaves the history the cap that it has."""
    delta_hooks: bool
    keep: int | None
    plugins: Sequence[str]
    plugin_config: Path | None
    opa_url: str | None = attrs.field(repr=False)
    budget: Sequence[str]
    replay: PlaybackSettings | None

    @property
    def playback(self) -> PlaybackSettings | None:
        """The replay settings if a capture answers everything, so that nothing is dialled and no store is opened."""
        return self.replay if self.replay and self.replay.mode == "none" else None

    @classmethod
    def read(cls) -> "Settings":
        """Check the current options and return them as settings. Raises `OptionsError`."""
        options = ctx.options
        for name, choices in _CHOICES.items():
            if (value := getattr(options, name)) not in choices:
                raise OptionsError(f"{name} is {value!r}. Use one of: {', '.join(choices)}.")
        for name, wanted in _OFF_WHEN_ABSENT.items():
            if (value := getattr(options, name)) is not None and not value.strip():  # as from an unset shell variable
                raise OptionsError(f"{name} is empty. Give {wanted}, or leave the option out.")
        if options.codex_accounts and not (options.codex_pool and comma_separated(options.codex_accounts)):
            raise OptionsError("codex_accounts needs the names of accounts, and codex_pool. Or leave it out.")
        if options.codex_drain < 0:
            raise OptionsError(f"codex_drain is {options.codex_drain}. Give a number of seconds, 0 or more.")
        if options.codex_record_mode != "none" and not options.codex_replay:
            raise OptionsError(
                "codex_record_mode needs a cassette. Add --set codex_replay=FILE.jsonl, or run --cassette."
            )
        replay = _playback() if options.codex_replay else None
        keeps_all = options.codex_keep.strip() == "all"
        return cls(
            backends=Backends(_url("codex_upstream"), _url("codex_api_upstream")),
            token_url=_url("codex_token_url"),
            hosts=frozenset(map(_host, comma_separated(options.codex_hosts))),
            websockets=options.codex_websockets,
            pool=options.codex_pool and not (replay and replay.mode == "none"),
            accounts=comma_separated(options.codex_accounts),
            client_token=options.codex_client_token,
            network=Network(options.codex_upstream_proxy and _url("codex_upstream_proxy"), options.codex_upstream_ca),
            limits=Limits(_size("codex_max_body"), _size("codex_max_event"), _size("codex_max_transcripts")),
            keepalive=_seconds("codex_keepalive"),
            timeout=_seconds("codex_timeout"),
            reconnect=_seconds("codex_reconnect"),
            record=options.codex_record,
            keeps_history=(options.codex_history or "").strip() != "off",
            history_cap=_history_cap(),
            delta_hooks=options.codex_delta_hooks,
            keep=None if keeps_all else _size("codex_keep", " Or give all, to keep everything."),
            plugins=comma_separated(options.codex_plugins),
            plugin_config=options.codex_plugin_config and Path(options.codex_plugin_config).expanduser(),
            opa_url=options.codex_opa_url,
            budget=tuple(options.codex_budget),
            replay=replay,
        )


def declare(loader: Loader) -> None:
    for name, (kind, default, text) in _OPTIONS.items():
        loader.add_option(name, kind, default, text, choices=_CHOICES.get(name))


def read_settings(specs: Sequence[str]) -> Settings:
    """Read the settings without a proxy, from the `--set` values and then config.yaml. Raises `OptionsError`."""
    ctx.options = Options()
    declare(Loader(SimpleNamespace(options=ctx.options)))
    ctx.options.set(*specs, defer=True)
    config.load(ctx.options, typed := set_options.by_name(specs))
    for message in config.unknown_names(ctx.options):
        raise OptionsError(message)
    if unknown := [name for name in typed if name not in ctx.options]:
        raise OptionsError(f"Unknown option(s): {', '.join(unknown)}")
    return Settings.read()


def refuse_bypass(hosts: Iterable[str], is_enforcing: bool) -> None:
    """Raises `OptionsError` if mitmproxy's own options would relay Codex's traffic unread."""
    options = ctx.options
    for mode in options.mode:
        if re.match(r"reverse:(tcp|tls|udp|dtls|quic)://", mode, re.IGNORECASE):
            raise OptionsError(f"--mode {mode} relays bytes, which nothing can screen. Use reverse:http(s)://….")
    for host in hosts if is_enforcing else ():
        for name, skips_matches in (("ignore_hosts", True), ("tcp_hosts", True), ("allow_hosts", False)):
            patterns = getattr(options, name)
            if patterns and any(re.search(pattern, f"{host}:443", re.I) for pattern in patterns) == skips_matches:
                raise OptionsError(f"{name} would take {host} around the plugins. Change it, or codex_hosts.")


def comma_separated(values: Iterable[str]) -> list[str]:
    """Split the values of a list option, which may be repeated or hold commas."""
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def _playback() -> PlaybackSettings:
    options = ctx.options
    try:
        ignored = tuple(map(re.compile, options.codex_replay_ignore))
    except re.error as error:
        reason = f"{error.pattern!r}, which is not a regular expression: {error}"
        raise OptionsError(f"codex_replay_ignore has {reason}.") from None
    if (outputs := options.codex_replay_outputs) not in (None, "status", "text"):
        raise OptionsError(f"codex_replay_outputs is {outputs!r}. Give status or text.")
    capture = Path(options.codex_replay).expanduser()
    waits = _seconds("codex_replay_wait"), _seconds("codex_replay_timeout")
    mode = "none" if options.codex_record_mode == "once" and capture.exists() else options.codex_record_mode
    return PlaybackSettings(capture, Matcher(options.codex_replay_strict, ignored, outputs), mode, _speed(), *waits)


def _speed() -> float | None:
    if (text := ctx.options.codex_replay_speed) is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 < (speed := float(text.strip().removesuffix("x"))) < math.inf:
            return speed
    raise OptionsError(f"codex_replay_speed is {text!r}. Give a number above 0, such as 0.5 or 10.")


def _history_cap() -> int | None:
    """Parse `codex_history`. It needs a unit: whoever types 5 does not mean to keep only five bytes."""
    if (text := ctx.options.codex_history) is None or text.strip() == "off":
        return None
    if not re.fullmatch(r"\d+[kmgt]b?", text.strip().lower()):
        raise OptionsError(f"codex_history is {text!r}. Give a size with its unit, such as 500m or 5g. Or give off.")
    return _size("codex_history", " Or give off.")


def _size(name: str, advice: str = "") -> int:
    text = getattr(ctx.options, name)
    with contextlib.suppress(ValueError):
        if (size := parse_size(text.strip().lower().removesuffix("b"))) and size > 0:
            return size
    raise OptionsError(f"{name} is {text!r}. Give a size such as 500k, 128m or 1g.{advice}")


def _seconds(name: str) -> int:
    seconds: int = getattr(ctx.options, name)
    if seconds < 1:
        raise OptionsError(f"{name} is {seconds}. Give a number of seconds, 1 or more.")
    return seconds


def _host(text: str) -> str:
    if host := host_of(text.rpartition("//")[2]):
        return host
    raise OptionsError(f"codex_hosts has {text!r}. Give host names, such as chatgpt.com.")


def _url(name: str) -> str:
    """Return an option's checked URL. The error does not quote it, since a proxy's URL may hold a password."""
    text: str = getattr(ctx.options, name).strip().rstrip("/")
    is_proxy = name == "codex_upstream_proxy"
    schemes = ("http", "https", "socks5", "socks5h") if is_proxy else ("http", "https")
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in schemes and url.hostname and url.port != 0 and text.isascii():
            if is_proxy or not (url.username or url.query):
                return text
    kinds = " or ".join(f"{scheme}://" for scheme in schemes)
    raise OptionsError(f"{name} is not a plain {kinds} URL. Give one such as http://127.0.0.1:3128.")
