"""Keep what a guard takes out of a request out of every record of the turn too.

A guard is an enforcing plugin that may change a request. The record is a copy of the turn, `Turn.kept`, in which the
client's frame, its request and the reply lack that text. `on_item` and `on_record` may be asked about any text, so they
also cover a prewarm or a denied request. `on_request` may not, so its rewrites are remembered, and text that it never
saw is withheld.
"""

import json
import logging
from collections.abc import Iterable, Sequence

import attrs
from cachetools import LRUCache, cached

from mitmcodex.conversation.editing import edit_text, texts_in
from mitmcodex.conversation.redaction import WITHHELD, replacements
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.rewording import reword
from mitmcodex.conversation.turn import QUOTED_MESSAGE, Turn
from mitmcodex.plugins.api import Deny, PluginError, Rewrite
from mitmcodex.plugins.slot import Slot, encoded_fields, replacement_of
from mitmcodex.plugins.views import TurnView
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.events import Event
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request

logger = logging.getLogger(__name__)

_SETTINGS = frozenset(
    {"model", "reasoning", "service_tier", "include", "tool_choice", "client_metadata", "prompt_cache_key"}
)
_REMEMBERED_CHANGES = 16384  # every turn repeats them. They are kept by hash, so that no item is held.


@attrs.define
class _Cuts:
    """What one guard takes out of one request, by the content of each item and field."""

    guard: Slot
    items: dict[bytes, Items] = attrs.field(factory=dict)
    fields: dict[str, bytes | None] = attrs.field(factory=dict)
    withholds_body: bool = False

    def __bool__(self) -> bool:
        return bool(self.items or self.fields or self.withholds_body)

    def of_items(self, items: Items) -> Items:
        return tuple(part for item in items for part in self.items.get(item.raw, (item,)))

    def of(self, request: Request) -> Request:
        if request.opaque is not None:
            return attrs.evolve(request, opaque=b"")
        fields = {name: self.fields.get(name, value) for name, value in request.fields.items()}
        left = {name: value for name, value in fields.items() if value is not None}
        return attrs.evolve(request, fields=left, items=self.of_items(request.items))


@attrs.define(repr=False, eq=False)
class Concealment:
    """The `Cover` of one turn. Until the request and the reply have been studied, it shows none of their text."""

    guards: Sequence[Slot]
    passed: int | None
    """The hash of the last item of this thread that the plugins let through."""
    screened_by: set[Slot] = attrs.field(factory=set)
    _sources: dict[bytes, bytes] = attrs.field(factory=dict)
    """For an item that a plugin made, the client's item that it came from."""
    _cuts: list[_Cuts] = attrs.field(factory=list)
    _taken_out: list[tuple[Item, Items]] = attrs.field(factory=list)
    _changes: dict[str, object] | None = None
    _reply: AssembledReply | None = None
    _texts: dict[tuple[str, bool], str] = attrs.field(factory=dict)
    _values: dict[str, str] = attrs.field(factory=dict)

    def __call__(self, turn: Turn) -> Turn:
        changes = self._changes
        if changes is None:
            empty = Request(turn.request.route, turn.request.headers).with_fields(model=turn.sent.model)
            changes = {"request": empty, "sent": empty, "frame": b"", "new_from": 0}
        if self._reply is None:
            changes = {**changes, "reply": attrs.evolve(turn.reply, received=[], items=[])}
        elif self._reply is not turn.reply:
            changes = {**changes, "reply": self._reply}
        if not (changes or self._texts):
            return turn
        verdicts = tuple(attrs.evolve(each, reason=self._reason(each.reason)) for each in turn.verdicts)
        kept = attrs.evolve(turn, verdicts=verdicts, failure=turn.failure and self._failure(turn.failure))
        return attrs.evolve(kept, **changes)  # type: ignore[arg-type]

    def events(self, stream: Sequence[Event]) -> list[Event]:
        """Return events of this turn as its record has them."""

        def concealed(text: str, is_code: bool) -> str:
            return self._without_values(self._texts.get((text, is_code), text))

        return reword(stream, concealed) if self._texts or self._cuts else list(stream)

    def taken_out(self) -> Iterable[tuple[Item, Items]]:
        return self._taken_out

    def learn(self, slot: Slot, hook: str, before: Request, rewrite: Rewrite) -> None:
        """Take note of a rewrite that a plugin has made to `before`."""
        if not any(guard.is_unpredictable for guard in self.guards):
            return
        remembers = slot in self.guards and slot.is_unpredictable and hook == "on_request"
        for index, replacement in rewrite.items.items():
            item, after = before.items[index], replacement_of(replacement)
            source = self._sources.get(item.raw, item.raw)
            self._sources |= {part.raw: source for part in after if part.raw not in self._sources}
            if not after:  # it keeps its place, so that the record's history stays whole
                after = (item if item.is_from_model else withheld(item),)
            if remembers and hash(source) not in slot.removed and _takes_out(item, after):
                slot.removed[hash(source)] = slot.removed[hash(item.raw)] = after
        for name, value in encoded_fields(rewrite).items() if remembers else ():
            if name in before.fields and name not in _SETTINGS:
                old, new = _as_item(name, before.fields[name]), (_as_item(name, value),) if value else ()
                if _takes_out(old, new):
                    slot.removed[hash(old.raw)] = new

    async def study_request(self, turn: Turn, is_passed: bool) -> None:
        """Work out the record of the request. One that `is_passed` has been through every guard, and goes out."""
        if self._changes is not None:
            return
        request, self._cuts = await self._concealed(turn, turn.request, is_passed)
        changes: dict[str, object] = {}
        is_whole = turn.follows_prewarm and any(guard.is_unpredictable for guard in self.guards)
        if self._cuts or is_whole:
            answered = turn.request.items[: turn.new_from]
            for cuts in self._cuts:
                answered = cuts.of_items(answered)
            frame = self._frame(turn, request, is_whole)
            changes = {"request": request, "frame": frame, "new_from": len(answered), "withheld": self._names(turn)}
        if not is_passed:
            sent = request if turn.sent is turn.request else (await self._concealed(turn, turn.sent, False))[0]
            changes |= {} if sent is turn.sent else {"sent": sent}
        for cuts in self._cuts:
            if cuts.guard in self.screened_by or not cuts.guard.is_unpredictable:  # else it is unseen, and may yet pass
                changed = [(Item(raw), after) for raw, after in cuts.items.items()]
                for name, value in cuts.fields.items():
                    old = _as_item(name, turn.request.fields.get(name, b"null"))
                    changed.append((old, (_as_item(name, value),) if value else ()))
                for before, after in () if cuts.guard.has_record_hook else changed:  # that one is asked instead
                    self._values |= _replaced_values(before, after)
                self._taken_out += changed
        self._changes = changes

    async def study_reply(self, turn: Turn) -> None:
        """Work out the record of the reply, in which the model may repeat or make up what a guard would take out."""
        found: dict[tuple[str, bool], str] = {}
        asked = [guard for guard in self.guards if guard.has_record_hook]
        if asked:
            reword(turn.reply.received, lambda text, is_code: found.setdefault((text, is_code), text))
            # A plugin that runs ahead of a guard may quote what that guard takes out.
            reasons = [each.reason for each in turn.verdicts if each.action != "rewrite"]
            reasons += [turn.failure.message] if turn.failure else []
            found |= {(reason, False): reason for reason in reasons if reason}
        items = tuple(Item.of(_carrier(*key)) for key in found)
        for guard in asked if items else ():
            context = tuple(Item(raw) for cuts in self._cuts if cuts.guard is guard for raw in cuts.items)
            cuts = await self._cuts_of(
                guard, turn, attrs.evolve(turn.request, items=context + items, opaque=None), True
            )
            items = tuple(next(iter(cuts.of_items((item,))), withheld(item)) for item in items)
        for key, item in zip(found, items, strict=True):
            if (text := item.text) != key[0]:
                self._texts[key] = text
        stream = self.events(turn.reply.received)
        if stream == turn.reply.received:
            self._reply = turn.reply
        else:
            reply = AssembledReply.of(stream)
            self._reply = attrs.evolve(reply, headers=turn.reply.headers, items=reply.items[: len(turn.reply.items)])

    async def for_audit(self, turn: Turn, items: Items) -> Items:
        """Pass what no request has held, such as a reply or a reason, through each guard's `on_item`.

        If a guard that has only `on_request` never saw the request, any of this may quote what it would take out.
        """
        for guard in self.guards:
            if guard.is_unpredictable and guard not in self.screened_by:
                return tuple(map(withheld, items))
            if "on_item" in guard.hooks and items:
                cuts = await self._cuts_of(guard, turn, Request(turn.request.route, items=items), True)
                items = tuple(next(iter(cuts.of_items((item,))), withheld(item)) for item in items)
        return items

    async def _concealed(self, turn: Turn, request: Request, is_passed: bool) -> tuple[Request, list[_Cuts]]:
        found = []
        for guard in self.guards:
            if cuts := await self._cuts_of(guard, turn, request, is_passed):
                request = cuts.of(request)
                found.append(cuts)
        return request, found

    async def _cuts_of(self, guard: Slot, turn: Turn, request: Request, is_passed: bool) -> _Cuts:
        cuts = _Cuts(guard)
        if request.opaque is not None:
            cuts.withholds_body = bool(request.opaque) and not is_passed
            return cuts
        has_failed = any(
            (each.plugin, each.phase, each.action) == (guard.name, "request", "error") for each in turn.verdicts
        )
        if guard.is_unpredictable or has_failed:
            self._recall(cuts, request, is_unseen=guard not in self.screened_by, is_broken=has_failed)
        if not has_failed:
            try:
                async with guard.guarded():
                    await _ask(cuts, TurnView(request, turn.new_from, turn.incremental, turn.complete))
            except PluginError as error:
                logger.warning(f"mitmcodex: the plugin {guard.name} failed, so a record lacks its text: {error}")
                self._recall(cuts, request, is_unseen=True, is_broken=True)
        return cuts

    def _recall(self, cuts: _Cuts, request: Request, is_unseen: bool, is_broken: bool) -> None:
        removed, hashes = cuts.guard.removed, [hash(item.raw) for item in request.items]
        seen = hashes.index(self.passed) + 1 if self.passed in hashes and not is_broken else 0
        for index, item in enumerate(request.items):
            if hashes[index] in removed:
                cuts.items[item.raw] = removed[hashes[index]]
            elif is_unseen and index >= seen and not (seen and item.is_from_model):
                if (blank := withheld(item)) is not item:
                    cuts.items[item.raw] = (blank,)
        for name in request.fields.keys() - _SETTINGS if removed or is_unseen else ():
            field = _as_item(name, request.fields[name])
            after = removed.get(hash(field.raw), (withheld(field) if is_unseen and not seen else field,))
            if after != (field,):
                cuts.fields[name] = jsontext.members(after[0].raw)[name] if after else None

    def _frame(self, turn: Turn, request: Request, is_whole: bool) -> bytes:
        """Return the client's frame with the cuts made. `is_whole` adds the items of the prewarm before it."""
        if turn.socket is None or request.opaque is not None:
            return request.body
        frame = Request.parse(request.route, {}, turn.frame)
        for cuts in self._cuts:
            frame = cuts.of(frame)
        if is_whole:
            fields = {name: value for name, value in frame.fields.items() if name != "previous_response_id"}
            frame = attrs.evolve(frame, fields=fields, items=request.items)
        return frame.body

    def _names(self, turn: Turn) -> tuple[str, ...]:
        """Return the plugins whose verdicts the record no longer shows the cause of."""
        names = [cuts.guard.name for cuts in self._cuts]
        if any(cuts.guard.is_unpredictable and cuts.guard not in self.screened_by for cuts in self._cuts):
            names += [each.plugin for each in turn.verdicts if each.action == "deny" and each.enforced]
        return tuple(dict.fromkeys(names))

    def _failure(self, failure: Failure) -> Failure:
        if (message := self._reason(failure.message)) == failure.message:
            return failure
        return Failure(failure.status, {**failure.error, "message": message})

    def _reason(self, text: str) -> str:
        return self._without_values(self._texts.get((text, False), text))

    def _without_values(self, text: str) -> str:
        for value, stand_in in self._values.items():
            for old, new in zip(_spellings(value), _spellings(stand_in), strict=True):
                text = text.replace(old, new)
        return text.partition(QUOTED_MESSAGE)[0] if text.startswith("mitmcodex: ") else text


def withheld(item: Item) -> Item:
    """Return the item with none of its text."""
    return edit_text(item, lambda text: text and WITHHELD)


async def _ask(cuts: _Cuts, view: TurnView) -> None:
    guard = cuts.guard
    if "on_item" in guard.hooks:
        for index, result in await guard.item_results(view):
            item = view.items[index]
            if isinstance(result, Deny) or _takes_out(item, (result,)):
                cuts.items.setdefault(item.raw, (withheld(item) if isinstance(result, Deny) else result,))
    if guard.has_record_hook and (rewrite := await guard.call("on_record", view)):
        cuts.items |= {view.items[index].raw: replacement_of(after) for index, after in rewrite.items.items()}
        cuts.fields |= encoded_fields(rewrite)


@cached(LRUCache(_REMEMBERED_CHANGES), key=lambda *change: hash(change))
def _takes_out(before: Item, after: Items) -> bool:
    """Whether a text is gone or changed. A rewrite that only adds to an item hides nothing."""
    left = "\n".join(text for item in after for text in texts_in(item))
    return any(text not in left for text in texts_in(before))


@cached(LRUCache(_REMEMBERED_CHANGES), key=lambda *change: hash(change))
def _replaced_values(before: Item, after: Items) -> dict[str, str]:
    left = "\n".join(text for item in after for text in texts_in(item))
    is_blank = not left.replace(WITHHELD, "").strip()
    return {} if is_blank else dict(replacements("\n".join(texts_in(before)), left))


def _spellings(text: str) -> tuple[str, ...]:
    """Return the text as it is, and in the two ways that it may stand in a call's JSON arguments."""
    return text, json.dumps(text, ensure_ascii=False)[1:-1], json.dumps(text)[1:-1]


def _as_item(name: str, value: bytes) -> Item:
    return Item(jsontext.join_members({name: value}))


def _carrier(text: str, is_code: bool) -> dict[str, object]:
    if is_code:
        return {"type": "function_call", "name": "", "call_id": "", "arguments": text}
    return Item.message("assistant", text).json()
