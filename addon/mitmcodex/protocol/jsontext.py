"""JSON that stays encoded: split and join documents without rewriting the values inside them.

msgspec does the work. It refuses lone surrogate escapes, which JavaScript tools do write,
so every function falls back to the standard library.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, NoReturn

import msgspec

MAX_DEPTH = 200


class Malformed(ValueError):
    """The bytes are not the JSON that was expected. The message says why, and quotes none of them."""


class TooDeep(Malformed):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {MAX_DEPTH} levels deep")


def loads(data: bytes) -> Any:
    try:
        try:
            return msgspec.json.decode(data)
        except msgspec.DecodeError:
            return _LENIENT.decode(data.decode())
    except RecursionError:
        raise TooDeep from None
    except ValueError as error:
        raise Malformed(f"it is not valid JSON ({error})") from None


def dumps(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":")).encode()


def peek(data: bytes | None) -> dict[str, Any]:
    """Decode an object that is only looked at. Anything else reads as empty."""
    try:
        return as_object(loads(data)) if data else {}
    except Malformed:
        return {}


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def map_strings(value: Any, change: Callable[[str, str], object], key: str = "") -> Any:
    """Copy `value` with `change(text, key)` in the place of each string. A list's elements have the list's key."""
    if isinstance(value, dict):
        return {name: map_strings(member, change, name) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(element, change, key) for element in value]
    return change(value, key) if isinstance(value, str) else value


def members(data: bytes) -> dict[str, bytes]:
    """Split an object into its encoded values."""
    try:
        return {key: bytes(value) for key, value in _MEMBERS.decode(data).items()}
    except (ValueError, msgspec.DecodeError, RecursionError):
        parts = _scan(data, dict, "an object")
        return {loads(key): value for key, value in zip(parts, parts, strict=True)}


def elements(data: bytes) -> list[bytes]:
    """Split an array into its encoded values."""
    try:
        return [bytes(value) for value in _ELEMENTS.decode(data)]
    except (ValueError, msgspec.DecodeError, RecursionError):
        return list(_scan(data, list, "an array"))


def join_members(values: Mapping[str, bytes]) -> bytes:
    return b"{%b}" % b",".join([dumps(key) + b":" + value for key, value in values.items()])


def join_elements(values: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(values)


def check_depth(data: bytes) -> None:
    """Refuse nesting that would overflow the stack of whoever decodes `data` later."""
    if len(data) <= 2 * MAX_DEPTH:
        return
    skeleton = data.translate(None, _NOT_BRACKETS)
    if len(skeleton) <= 2 * MAX_DEPTH:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.translate(None, _NOT_BRACKETS_OR_QUOTES).split(b'"')[::2])
    if max(accumulate(map(_DEPTH_STEP.__getitem__, outside_strings)), default=0) > MAX_DEPTH:
        raise TooDeep


def _scan(data: bytes, kind: type, described: str) -> Iterator[bytes]:
    """Yield the encoded parts of a container: its elements, or its keys and values in turn."""
    if not isinstance(loads(data), kind):
        raise Malformed(f"it is not {described}")
    text = data.decode().strip()
    position = 1
    while (part := _PART_START.search(text, position)) and part.start() < len(text) - 1:
        _, position = _LENIENT.raw_decode(text, part.start())
        yield text[part.start() : position].encode()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 4000 else float(digits)  # int() refuses longer ones


_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ELEMENTS = msgspec.json.Decoder(list[msgspec.Raw])
_LENIENT = json.JSONDecoder(parse_int=_integer, parse_constant=_refuse_constant)
_PART_START = re.compile(r"[^\s,:]")
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_NOT_BRACKETS_OR_QUOTES = _NOT_BRACKETS.replace(b'"', b"")
