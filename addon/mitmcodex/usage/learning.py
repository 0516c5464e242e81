"""Learn the facts of each turn in one file. This is the only step of `usage` that reads a conversation's text."""

import functools
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs

from mitmcodex.captures.naming import named
from mitmcodex.captures.record import CapturedTurn
from mitmcodex.captures.threads import TITLE, ThreadBook, hidden_start, title_in
from mitmcodex.conversation.caching import CacheSettings
from mitmcodex.conversation.prices import tier_name
from mitmcodex.conversation.request_parts import INSTRUCTIONS, TOOL_OUTPUT, TOOLS, Part
from mitmcodex.conversation.sameness import json_key
from mitmcodex.conversation.token_estimates import TokenEstimator
from mitmcodex.display.diff_page import can_be_previous
from mitmcodex.display.listing import thread_of
from mitmcodex.protocol.items import COMPACTIONS, Item, Items, folders_in, is_typed
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line
from mitmcodex.protocol.workspaces import project_of
from mitmcodex.usage.commands import family_of
from mitmcodex.usage.facts import OWN_LOGIN, UNKNOWN, Context, Piece, TurnFacts
from mitmcodex.usage.windows import Windows, has_searched, request_of

_SUMMARY = b'"Another language model started to solve this problem'
"""How a summary opens when Codex compacts by itself, and not through the backend."""
_LONGEST_NAME, _LONGEST_PATH = 200, 1000


class Learnt(NamedTuple):
    turn: CapturedTurn
    facts: TurnFacts
    window: TokenEstimator | None
    """Good until the next turn. None unless the turn holds a whole conversation."""


@attrs.define(repr=False)
class Learner:
    """Follows the threads of one file."""

    sizes_rollouts: bool = True
    """Without it a rollout's facts have no `context`, which takes most of the time, and which no total needs."""
    _number: int = 0
    _book: ThreadBook = attrs.field(factory=ThreadBook)
    _windows: Windows = attrs.field(factory=Windows)
    _contexts: dict[str, Context] = attrs.field(factory=dict)
    _in_rollouts: set[str] = attrs.field(factory=set)
    """The threads whose last turn came from a rollout. A conversation may have turns of both kinds."""
    _environments: dict[str, tuple[str, Items]] = attrs.field(factory=dict)
    """Each thread's folder, and the item that names it."""

    def take(self, turns: Iterable[CapturedTurn]) -> Iterator[Learnt]:
        for turn in named(turns, self._book, with_titles=False):  # a title may be for a thread of another file
            if turn.meta.kind == "turn":
                self._number += 1
                yield self._learn(turn)

    def _learn(self, turn: CapturedTurn) -> Learnt:
        meta, thread, tier = turn.meta, thread_of(turn.meta), turn.meta.tier
        window = context = None
        if turn.is_whole and (self.sizes_rollouts or not turn.from_rollout):
            window, context = self._follow(thread, turn, request := request_of(turn))
        if turn.from_rollout:
            folder, project = turn.folder, turn.repository or turn.folder
        else:
            folder, environment = self._environments.get(thread, ("", ()))
            request = request if window else request_of(turn)
            project = project_of(attrs.evolve(request, items=environment))
            tier = tier or tier_name(request.get("service_tier"))
        facts = TurnFacts(
            number=self._number,
            offset=turn.offset,
            turn=meta.number,
            at=turn.started_at,
            seconds=meta.seconds or 0.0,
            thread=thread,
            described=meta.named_thread,
            title=title_in(turn.output) if meta.thread_kind == TITLE else "",
            folder=_path_line(folder),
            project=_path_line(project),
            response_id=meta.response_id,
            from_rollout=turn.from_rollout,
            origin=turn.origin,
            prewarm=meta.prewarm,
            resent=turn.resent,
            model=meta.model or UNKNOWN,
            priced_as=meta.answered_by or meta.model or UNKNOWN,
            tier=tier,
            usage=meta.usage,
            account=meta.account or (OWN_LOGIN if meta.attempts else UNKNOWN),
            login=turn.login,
            plan=turn.plan,
            quota=turn.quota,
            has_moved=not turn.from_rollout and meta.has_moved,
            rewritten_by=tuple(verdict.plugin for verdict in meta.rewrites) if meta.verdicts else (),
            edited=meta.edited,
            mark=_mark_of(request_of(turn).items) if turn.is_whole and not meta.usage else None,
            context=context,
        )
        return Learnt(turn, facts, window)

    def _follow(self, thread: str, turn: CapturedTurn, request: Request) -> tuple[TokenEstimator, Context]:
        if turn.from_rollout != (thread in self._in_rollouts):  # what a rollout lacks would look like an edit
            self._in_rollouts ^= {thread}
            self._windows.pop(thread, None)
        before = self._contexts.get(thread) if thread in self._windows else None
        window, kept = self._windows.take(turn, request)
        is_continued, items = can_be_previous(turn), request.items
        kept = kept if before and is_continued else 0
        new = items[window.kept_items :] if before else items
        is_broken = before and window.kept_items < before.items
        summary = _summary_in(items if is_broken else new)
        context = Context(
            kept,
            tuple(map(_piece, window.parts[kept:])),
            is_continued,
            CacheSettings.of(request),
            preamble=before.preamble if before and not window.changed_fields else _preamble_of(request),
            summary=summary or (before.summary if before and not is_broken else 0),
            items=len(items),
            last_item=_digest(items[-1]) if items else 0,
            broke_at=window.kept_items + 1 if is_broken else 0,
            opening=None if before else tuple(map(_digest, items)),
            has_new_prompt=any(map(is_typed, new)),
            searched=has_searched(turn),
        )
        if is_continued:
            self._contexts[thread] = context
        for item in () if turn.from_rollout else reversed(new):
            if folders := folders_in([item]):
                self._environments[thread] = folders[0], (item,)
                break
        return window, context


@functools.lru_cache(64)
def _path_line(path: str) -> str:
    return one_line(path, _LONGEST_PATH)


def _mark_of(items: Items) -> tuple[int, int]:
    return len(items), _digest(items[-1]) if items else 0


def _piece(part: Part) -> Piece:
    group = part.group
    name, family = _names_of(part.name, group == TOOL_OUTPUT) if part.name else ("", "")
    return Piece(group, name, family, part.tokens, part.measured)


@functools.lru_cache(4096)
def _names_of(name: str, is_command: bool) -> tuple[str, str]:
    """Return a part's name and its family's, with no secret in them, since they are stored and printed."""
    shown = hidden_start(name, _LONGEST_NAME)
    return one_line(shown, _LONGEST_NAME), family_of(name if name.startswith(shown) else shown) if is_command else ""


def _preamble_of(request: Request) -> int:
    return _checksum("".join(json_key(request.fields.get(name, b"null")) for name in (TOOLS, INSTRUCTIONS)))


def _summary_in(items: Items) -> int:
    summaries = (item for item in reversed(items) if item.type in COMPACTIONS or _SUMMARY in item.raw[:400])
    return next((_checksum(f"{item.json().get('encrypted_content')}{item.text}") for item in summaries), 0)


def _digest(item: Item) -> int:
    """Return a number that an item keeps however Codex spells it."""
    return _checksum(item.type + (item.call_id or item.text))


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
