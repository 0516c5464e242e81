"""What a rollout says around its items: the settings, the folder, the login and the quota."""

import functools
import hashlib
from typing import Any, NamedTuple

import msgspec

from mitmcodex.captures.readings import Reading, Readings
from mitmcodex.captures.rollouts.lines import RolloutLine, seconds_in
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.prices import tier_name
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import TURN_METADATA
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import GENERAL, Window, limit_id, number
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line
from mitmcodex.protocol.workspaces import repository_name


class Settings(NamedTuple):
    model: str = ""
    effort: str = ""
    tier: str = ""
    folder: str = ""

    def with_context(self, context: dict[str, Any]) -> "Settings":
        """Apply a `turn_context`."""
        mode = as_object(as_object(context.get("collaboration_mode")).get("settings"))
        return Settings(
            as_text(context.get("model")) or self.model,
            as_text(context.get("effort") or mode.get("reasoning_effort")),
            tier_name(context["service_tier"]) if "service_tier" in context else self.tier,
            as_text(context.get("cwd")) or self.folder,
        )

    def with_applied(self, applied: dict[str, Any]) -> "Settings":
        """Apply a `thread_settings_applied`, which has all of the settings, and leaves out the standard tier."""
        model = self.model or as_text(applied.get("model"))  # a change first compacts with the old one
        return self._replace(model=model, tier=tier_name(applied.get("service_tier")))

    @property
    def fields(self) -> dict[str, object]:
        """The settings as a request has them."""
        optional = {"reasoning": self.effort and {"effort": self.effort}, "service_tier": self.tier}
        return {"model": self.model} | {name: value for name, value in optional.items() if value}


class Surroundings(NamedTuple):
    """What all turns with the same settings share."""

    model: str
    head: bytes
    """A request's body up to its items."""
    repository: str
    login: str

    @classmethod
    def of(cls, session: dict[str, Any], settings: Settings, first_items: Items) -> "Surroundings":
        fields = settings.fields
        prompt = as_text(as_object(session.get("base_instructions")).get("text"))
        if prompt and not any(b'"model.base_instructions"' in item.raw for item in first_items):
            fields["instructions"] = prompt
        head = jsontext.dumps(fields)[:-1] + b',"input":['
        return cls(one_line(settings.model), head, _repository_of(session, settings.folder), _login_of(session))


class _TokenCount(msgspec.Struct, gc=False):
    """Its parts stay encoded, since most repeat those of the one before."""

    info: msgspec.Raw = msgspec.Raw()
    rate_limits: msgspec.Raw = msgspec.Raw()


_TOKEN_COUNT = msgspec.json.Decoder(_TokenCount)


def token_count_in(event: bytes) -> tuple[bytes, bytes]:
    """Return the `info` and the `rate_limits` of a `token_count`."""
    try:
        count = _TOKEN_COUNT.decode(event)
    except (ValueError, msgspec.DecodeError, RecursionError):
        members = jsontext.members(event)
        return members.get("info", b""), members.get("rate_limits", b"")
    return bytes(count.info), bytes(count.rate_limits)


def _repository_of(session: dict[str, Any], folder: str) -> str:
    """Return the repository that a thread started in, unless it has since moved out of that folder."""
    start = as_text(session.get("cwd"))
    has_moved = folder != start and not folder.startswith((f"{start}/", f"{start}\\"))
    return "" if has_moved else repository_name(as_text(as_object(session.get("git")).get("repository_url")))


def _login_of(session: dict[str, Any]) -> str:
    """Return a short digest of the login that started a thread, which newer versions name, or ""."""
    ids = [as_text(session.get(key)) for key in ("creator_user_id", "creator_account_id")]
    return hashlib.sha256(jsontext.dumps(ids)).hexdigest()[:6] if any(ids) else ""


def thread_of(thread: str, session: dict[str, Any], parent: str, items: Items) -> Thread:
    """Describe a rollout's thread as the proxy would, from what the request's metadata would have said."""
    role = as_object(session.get("source")).get("subagent")
    is_spawned = session.get("parent_thread_id") or as_object(role).get("thread_spawn")
    facts = {
        "thread_source": session.get("thread_source"),
        "parent_thread_id" if is_spawned else "forked_from_thread_id": parent,
        "agent_name": session.get("agent_path"),
        "subagent_kind": as_text(role) or as_object(role).get("other"),
    }
    return Thread.of(Request(headers={"thread-id": thread, TURN_METADATA: jsontext.dumps(facts).decode()}, items=items))


def limits_in(encoded: bytes, line: RolloutLine) -> tuple[dict[str, Readings], str]:
    """Read a `rate_limits` of any version. Returns its readings under its limit's name, and the plan."""
    return _limits_in(encoded, line.at if b"resets_in_seconds" in encoded else 0.0)


@functools.lru_cache(16)
def _label_of(minutes: int) -> str:
    return Window(0, minutes).label


@functools.lru_cache(16)
def _limits_in(encoded: bytes, at: float) -> tuple[dict[str, Readings], str]:
    limits = jsontext.peek(encoded)
    limit, found = one_line(limit_id(limits.get("limit_id"))) or GENERAL, []
    for slot in ("primary", "secondary"):
        window = as_object(limits.get(slot)) or {key.removeprefix(f"{slot}_"): value for key, value in limits.items()}
        used, minutes = number(window.get("used_percent")), number(window.get("window_minutes"))
        if used is not None and minutes != 0:  # a window that the plan does not use has no length
            left, written = number(window.get("resets_in_seconds")), window.get("resets_at")
            reset_at = at + left if left else number(written) or seconds_in(as_text(written))
            found.append(Reading(limit, _label_of(int(minutes or 0)), used, int(reset_at)))
    return {limit: tuple(found)} if found else {}, one_line(as_text(limits.get("plan_type")), 40)
