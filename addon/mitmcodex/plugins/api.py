"""What a plugin is, and what its hooks may return."""

import re
from collections.abc import Awaitable, Mapping, Sequence
from typing import ClassVar, Literal

import attrs

from mitmcodex.plugins.views import Response, ToolCall, TurnView
from mitmcodex.protocol.items import Item

type Mode = Literal["enforce", "observe", "off"]
type Returns[T] = T | Awaitable[T | None] | None

HOOKS = ("on_item", "on_request", "on_tool_call", "on_response", "on_audit")


@attrs.frozen
class Deny:
    """End the turn. The user reads `reason` in Codex."""

    reason: str = attrs.field(converter=str)
    advice: str = attrs.field(default="", converter=str, kw_only=True)
    """How the user carries on, in place of the usual advice to go back."""
    rule: str = attrs.field(default="", converter=str, kw_only=True)
    """What stands for the reason in an audit trail that holds no conversation text. It must quote none."""


@attrs.frozen
class Skip:
    """Let it pass, and record that the plugin did not judge it."""

    reason: str = attrs.field(converter=str)


@attrs.frozen
class Rewrite:
    """Change the outgoing copy of the request. Make the same change on every turn, or the prompt cache misses."""

    reason: str = attrs.field(default="", converter=str)
    items: Mapping[int, Item | Sequence[Item]] = attrs.field(factory=dict, kw_only=True)
    """By index in `turn.items`, what takes an item's place: one item, several, or `[]`. They are new if it was."""
    fields: Mapping[str, object] = attrs.field(factory=dict, kw_only=True)
    """Top-level fields to set. `None` removes one, and `bytes` stand for encoded JSON."""
    rule: str = attrs.field(default="", converter=str, kw_only=True)
    """As for `Deny`."""


class PluginError(Exception):
    """A failure that a plugin has put into words for the user. `rule` is as for `Deny`."""

    rule = ""  # for a subclass with an `__init__` of its own

    def __init__(self, *args: object, rule: str = "") -> None:
        super().__init__(*args)
        self.rule = rule


class Plugin:
    """Override any of the hooks. The parameters of `__init__` are the plugin's settings.

    A hook that returns `None` allows. A plain `def` runs in a thread of its own and may block; an `async def`
    runs on the proxy's event loop and must not. One instance serves all conversations, at the same time.
    """

    name: ClassVar[str] = "plugin"
    """In verdicts and in the config file. `NoForcePush` is `no-force-push` unless it says otherwise."""
    needs_history: ClassVar[bool] = False
    """True keeps the plugin from ever being run on a part of a conversation."""
    runs_in_replay: ClassVar[bool] = True
    """False leaves it out of `mitmcodex replay`, as suits one that writes files or sends reports."""
    keeps_originals: ClassVar[bool] = False
    """True says that its rewrites hide nothing, so a capture may keep the text that they replace."""
    mode: ClassVar[Mode] = "enforce"
    timeout: ClassVar[float] = 5.0
    """Seconds for a request with its items, for a tool call, and for a response."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()

    def on_item(self, item: Item) -> Returns[Item | Deny]:
        """Called once for each item of the outgoing history. Its result is used again on every later turn."""
        return None

    def on_request(self, turn: TurnView) -> Returns[Deny | Rewrite | Skip]:
        """Called before the request leaves, with the changes of earlier plugins and of `on_item`."""
        return None

    def on_tool_call(self, turn: TurnView, call: ToolCall) -> Returns[Deny | Skip]:
        """Called while the response's tool calls are held. If one is denied, Codex gets none of them."""
        return None

    def on_response(self, turn: TurnView, response: Response) -> Returns[None]:
        """Called when the turn has ended, however it did."""
        return None

    def on_audit(self, turn: TurnView, response: Response) -> Returns[None]:
        """Called last, with every verdict, and with only the text that the guards left, whatever the plugins' order.

        It also hears of a request to a sibling route, such as a web search, that a plugin denied.
        """
        return None

    def on_record(self, turn: TurnView) -> Returns[Rewrite]:
        """Return what to take out of a capture. It may be asked about any text, a prewarm's or a reply's too."""
        return None

    def uses(self, hook: str) -> bool:
        """Override this when a setting makes a hook needless. Tool calls are held only if some plugin judges them."""
        return getattr(type(self), hook) is not getattr(Plugin, hook)

    async def aclose(self) -> None:
        """Called when the proxy stops."""
