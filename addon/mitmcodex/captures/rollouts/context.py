"""What a rollout says around its items: the settings, the folder, the login and the quota."""

import hashlib
from typing import Any

import attrs

from mitmcodex.captures.readings import Reading, Readings
from mitmcodex.captures.threads import Thread
from mitmcodex.conversation.prices import tier_name
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import TURN_METADATA
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.quota import GENERAL, Window, number
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line
from mitmcodex.protocol.workspaces import repository_name


@attrs.frozen
class Settings:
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
        return attrs.evolve(self, model=model, tier=tier_name(applied.get("service_tier")))

    @property
    def fields(self) -> dict[str, object]:
        """The settings as a request has them."""
        optional = {"reasoning": self.effort and {"effort": self.effort}, "service_tier": self.tier}
        return {"model": self.model} | {name: value for name, value in optional.items() if value}


def repository_of(session: dict[str, Any], folder: str) -> str:
    """Return the repository that a thread started in, unless it has since moved out of that folder."""
    start = as_text(session.get("cwd"))
    has_moved = folder != start and not folder.startswith((f"{start}/", f"{start}\\"))
    return "" if has_moved else repository_name(as_text(as_object(session.get("git")).get("repository_url")))


def login_of(session: dict[str, Any]) -> str:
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


def quota_in(limits: dict[str, Any], at: float) -> dict[str, Readings]:
    """Read a `rate_limits` of any version, and return its readings under its limit's name."""
    limit, found = one_line(as_text(limits.get("limit_id"))) or GENERAL, []
    for slot in ("primary", "secondary"):
        window = as_object(limits.get(slot)) or {key.removeprefix(f"{slot}_"): value for key, value in limits.items()}
        if (used := number(window.get("used_percent"))) is not None:
            label = Window(used, int(number(window.get("window_minutes")) or 0)).label
            left = number(window.get("resets_in_seconds"))
            reset_at = number(window.get("resets_at")) or (at + left if left else 0)
            found.append(Reading(limit, label, used, int(reset_at)))
    return {limit: tuple(found)} if found else {}
