"""A request as it goes out over HTTPS, without its credentials."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import parse_qs

import attrs

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.headers import ROUTING_HINT, TURN_METADATA, Headers, is_valid
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.routes import Owner, Route

GUARDIAN = "x-codex-guardian"
GUARDIAN_MODEL = "codex-auto-review"
_CHATGPT_ONLY_METADATA = ("guardian_credits_requested", "parent_response_id")
_OTHER_INPUTS = {"codex/chat/completions": "messages", "codex/conversations": "items"}


@attrs.frozen(slots=False, repr=False)
class Request:
    """A request whose values stay encoded, so that unknown fields pass and building the body is one join."""

    route: Route = attrs.field(factory=Route)
    headers: Headers = attrs.field(factory=dict)
    fields: Mapping[str, bytes] = attrs.field(factory=dict)
    """The body's members, without `input`."""
    items: Items = ()
    input_form: type[list[Any]] | type[str] | str | None = list
    """How the client wrote `input`: as a list, as a string that stands for one user message, or not at all.

    A route that calls its list something else has that name here.
    """
    opaque: bytes | None = None
    """The body of a route whose JSON we do not read."""

    @classmethod
    def parse(cls, route: Route, headers: Headers, body: bytes) -> "Request":
        """Parse a body. One that is not JSON raises `jsontext.Malformed`, or stays opaque if its route allows that."""
        try:
            return cls._parse(route, headers, body)
        except jsontext.Malformed:
            if route.owner is Owner.ANY or body.lstrip().startswith(b"{"):
                raise
            return cls(route, headers, opaque=body)

    @classmethod
    def _parse(cls, route: Route, headers: Headers, body: bytes) -> "Request":
        if not body.isascii():
            try:
                body.decode()
            except UnicodeDecodeError:
                raise jsontext.Malformed("it is not UTF-8") from None
        fields = jsontext.members(body)
        key = next((key for tree, key in _OTHER_INPUTS.items() if route.is_under(tree)), "input")
        raw_input = fields.pop(key, b"null")
        for value in fields.values():
            jsontext.check_depth(value)
        if raw_input == b"null":
            return cls(route, headers, fields, input_form=None)
        if raw_input.startswith(b'"'):
            return cls(route, headers, fields, (Item.message("user", jsontext.loads(raw_input)),), input_form=str)
        if not raw_input.startswith(b"["):
            raise jsontext.Malformed(f"its {key} is neither a list nor a string")
        items = tuple(map(Item, jsontext.elements(raw_input)))
        for item in items:
            jsontext.check_depth(item.raw)
        return cls(route, headers, fields, items, list if key == "input" else key)

    def encoded_as(self, body: bytes) -> "Request":
        """Keep the bytes that this request was parsed from, so that they go out untouched."""
        self.__dict__["body"] = body
        return self

    @cached_property
    def body(self) -> bytes:
        if self.opaque is not None:
            return self.opaque
        if self.input_form is None and not self.items:
            return jsontext.join_members(self.fields)
        if self.input_form is str and len(self.items) == 1 and _is_plain_question(self.items[0]):
            return jsontext.join_members({**self.fields, "input": jsontext.dumps(self.items[0].text)})
        head = jsontext.join_members({**self.fields, as_text(self.input_form) or "input": b"["})[:-1]
        parts = [b","] * max(0, 2 * len(self.items) - 1)
        parts[::2] = [item.raw for item in self.items]
        return b"".join([head, *parts, b"]}"])  # the one copy of the history that a turn makes

    def get(self, field: str) -> Any:
        return jsontext.loads(self.fields[field]) if field in self.fields else None

    def with_fields(self, **values: object) -> "Request":
        encoded = {name: jsontext.dumps(value) for name, value in values.items()}
        return attrs.evolve(self, fields={**self.fields, **encoded})

    def with_headers(self, headers: Headers) -> "Request":
        changed = attrs.evolve(self, headers=headers)
        return changed.encoded_as(self.body) if "body" in self.__dict__ else changed

    def without_header(self, name: str) -> "Request":
        if name not in self.headers:
            return self
        return self.with_headers({key: value for key, value in self.headers.items() if key != name})

    @cached_property
    def model(self) -> str:
        return as_text(self.get("model"))

    @cached_property
    def client_metadata(self) -> dict[str, Any]:
        return jsontext.peek(self.fields.get("client_metadata"))

    @cached_property
    def turn_metadata(self) -> dict[str, Any]:
        encoded = self.headers.get(TURN_METADATA) or as_text(self.client_metadata.get(TURN_METADATA))
        return jsontext.peek(encoded.encode(errors="replace"))

    @property
    def thread(self) -> str:
        return self.headers.get("thread-id") or self.session

    @cached_property
    def session(self) -> str:
        """The session id, which a thread shares with its subagents. Each route has its own place for it."""
        if named := self.headers.get("session-id") or self.headers.get("session_id"):
            return named
        if self.route.is_turn:
            return as_text(self.get("prompt_cache_key"))
        is_small_json = self.opaque is not None and self.opaque.startswith(b"{") and len(self.opaque) < 2**16
        get = jsontext.peek(self.opaque).get if is_small_json else self.get
        places = (
            self.turn_metadata.get("session_id"),
            as_object(get("context")).get("session_id"),
            self.client_metadata.get("session_id"),
            *map(get, ("session_id", "prompt_cache_key")),
            get("id") if self.route.name == "codex/alpha/search" else None,
            *parse_qs(self.route.target.partition("?")[2]).get("session_id", ()),
        )
        return next(filter(None, map(as_text, places)), "")

    @property
    def turn_id(self) -> str:
        """Codex's name for everything between two user messages."""
        return as_text(self.client_metadata.get("turn_id"))

    def leans_on_stored_items(self, encoded: bytes) -> bool:
        """Whether a part of the conversation is with the backend. `encoded` is what this was parsed from."""
        has_reference = b"item_reference" in encoded and any(item.type == "item_reference" for item in self.items)
        return has_reference or bool(self.get("conversation"))

    @property
    def routing_hint(self) -> str:
        tier = as_text(self.get("service_tier"))
        return f"model={self.model};tier={tier}" if tier else f"model={self.model}"

    @property
    def is_guardian(self) -> bool:
        """Whether the request is Codex's review of a command, in the form that only a ChatGPT login gets."""
        return GUARDIAN in self.headers or self.model == GUARDIAN_MODEL

    def fit_for(self, credentials: Credentials) -> "Request":
        """Adapt the request to what Codex would send with this kind of login, which may not be the client's kind."""
        if not self.route.is_turn:
            return self
        if credentials.is_api_key:
            request = self.without_header(ROUTING_HINT).without_header(GUARDIAN)
            kept = {key: value for key, value in self.client_metadata.items() if key not in _CHATGPT_ONLY_METADATA}
            return request if len(kept) == len(self.client_metadata) else request.with_fields(client_metadata=kept)
        request = self if "store" in self.fields else self.with_fields(store=False)
        if self.input_form is str:
            request = attrs.evolve(request, input_form=list)
        if ROUTING_HINT in self.headers or GUARDIAN in self.headers or not is_valid(ROUTING_HINT, self.routing_hint):
            return request
        return request.with_headers({**self.headers, ROUTING_HINT: self.routing_hint})


def _is_plain_question(item: Item) -> bool:
    """Whether the item is only a user's text, and so can go as a string. A plugin may have made it more."""
    return item.json() == Item.message("user", item.text).json()
