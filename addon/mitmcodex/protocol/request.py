"""A request as it goes out over HTTPS, without its credentials."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import attrs

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.headers import ROUTING_HINT, Headers, is_valid
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.routes import Route


@attrs.frozen(slots=False, repr=False)
class Request:
    """Every value stays encoded, so unknown fields pass and building the body is one join."""

    route: Route = attrs.field(factory=Route)
    headers: Headers = attrs.field(factory=dict)
    fields: Mapping[str, bytes] = attrs.field(factory=dict)
    """The body's members, without `input`."""
    items: Items = ()
    input_form: type[list[Any]] | type[str] | None = list
    """How the client wrote `input`: as a list, as a string that stands for one user message, or not at all."""
    opaque: bytes | None = None
    """The body of a route whose JSON we do not read."""

    @classmethod
    def parse(cls, route: Route, headers: Headers, body: bytes) -> "Request":
        """Raises `jsontext.Malformed`."""
        if not body.isascii():
            try:
                body.decode()
            except UnicodeDecodeError:
                raise jsontext.Malformed("it is not UTF-8") from None
        fields = jsontext.members(body)
        given = fields.pop("input", b"null")
        for value in fields.values():
            jsontext.check_depth(value)
        if given == b"null":
            return cls(route, headers, fields, input_form=None)
        if given.startswith(b'"'):
            return cls(route, headers, fields, (Item.message("user", jsontext.loads(given)),), input_form=str)
        if not given.startswith(b"["):
            raise jsontext.Malformed("its input is neither a list nor a string")
        items = tuple(map(Item, jsontext.elements(given)))
        for item in items:
            jsontext.check_depth(item.raw)
        return cls(route, headers, fields, items)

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
        if self.input_form is str and len(self.items) == 1:
            return jsontext.join_members({**self.fields, "input": jsontext.dumps(self.items[0].text)})
        head = jsontext.join_members({**self.fields, "input": b"["})[:-1]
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
        return jsontext.as_text(self.get("model"))

    @cached_property
    def client_metadata(self) -> dict[str, Any]:
        return jsontext.peek(self.fields.get("client_metadata"))

    @property
    def thread(self) -> str:
        return self.headers.get("thread-id") or self.session

    @property
    def session(self) -> str:
        """Shared by a thread and its subagents, as the prompt cache is."""
        named = self.headers.get("session-id") or self.headers.get("session_id")
        return named or jsontext.as_text(self.get("prompt_cache_key"))

    @property
    def turn_id(self) -> str:
        """Codex's name for everything between two user messages."""
        return jsontext.as_text(self.client_metadata.get("turn_id"))

    def leans_on_stored_items(self, encoded: bytes) -> bool:
        """Whether a part of the conversation is with the backend. `encoded` is what this was parsed from."""
        has_reference = b"item_reference" in encoded and any(item.type == "item_reference" for item in self.items)
        return has_reference or bool(self.get("conversation"))

    @property
    def routing_hint(self) -> str:
        tier = jsontext.as_text(self.get("service_tier"))
        return f"model={self.model};tier={tier}" if tier else f"model={self.model}"

    def fit_for(self, credentials: Credentials) -> "Request":
        """What Codex would send with this kind of login, which may not be the kind that the client has."""
        if not self.route.is_turn:
            return self
        if credentials.is_api_key:
            request = self.without_header(ROUTING_HINT)
            metadata = dict(self.client_metadata)
            had_flag = metadata.pop("guardian_credits_requested", None) is not None
            return request.with_fields(client_metadata=metadata) if had_flag else request
        request = self if "store" in self.fields else self.with_fields(store=False)
        if ROUTING_HINT in self.headers or not is_valid(ROUTING_HINT, self.routing_hint):
            return request
        return request.with_headers({**self.headers, ROUTING_HINT: self.routing_hint})
