"""Read the plugins' config file, and check each table against the parameters that it is for."""

import difflib
import inspect
import re
import tomllib
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from mitmcodex.plugins.api import PluginError
from mitmcodex.protocol.text import decode_saved, one_line

VERSION = 1

type Table = dict[str, Any]


class PluginConfigError(PluginError):
    """The plugins cannot be set up as asked. The message is one line that names the cause and the way out."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message, 600))


def read_text(path: Path) -> str:
    try:
        return decode_saved(path.read_bytes())
    except OSError as error:
        raise PluginConfigError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PluginConfigError(f"cannot read {path}: it is not UTF-8. Save it as UTF-8.") from None


def read_tables(path: Path) -> dict[str, Table]:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = "Write patterns and Windows paths in 'single quotes'." if "\\" in str(error) else "See docs/plugins.md."
        raise PluginConfigError(f"{path} is not valid TOML: {error}. {hint}") from None
    if (version := document.pop("version", VERSION)) != VERSION:
        raise PluginConfigError(f"{path} has version = {version!r}, and this mitmcodex reads version = {VERSION}.")
    for key, table in document.items():
        if not isinstance(table, dict):
            raise PluginConfigError(f"{path}: {key} is not in a plugin's table. Put it under one such as [leak-guard].")
    return document


def parameters(target: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return the parameters that a user may set: the named ones that do not start with an underscore."""
    return {
        name: parameter
        for name, parameter in inspect.signature(target, eval_str=True).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and not name.startswith("_")
    }


def convert(plugin: str, table: Table, known: Mapping[str, inspect.Parameter], folder: Path) -> Table:
    """Convert a table's values to the types that `known` asks for. A relative path starts at `folder`."""

    def as_path(kind: type, value: object) -> Path:
        if kind is not Path or not isinstance(value, str):
            raise TypeError(f"Expected `{'str' if kind is Path else kind.__name__}`, got `{type(value).__name__}`")
        return folder / Path(value).expanduser()

    converted = {}
    for key, value in table.items():
        if key not in known:
            raise PluginConfigError(f"{plugin} has no setting {key}. {suggestion(key, known)}")
        kind = _type_of(known[key])
        if typing.get_origin(kind) is Literal and value not in (choices := typing.get_args(kind)):
            raise PluginConfigError(f"{plugin}: {key} cannot be {value!r}. {suggestion(str(value), choices)}")
        try:
            converted[key] = msgspec.convert(value, kind, dec_hook=as_path)
        except msgspec.ValidationError as error:
            raise PluginConfigError(f"{plugin}: {key} is wrong. {_explain(key, value, kind, str(error))}") from None
    return converted


def suggestion(typed: str, choices: Collection[object]) -> str:
    names = [str(choice) for choice in choices]
    if close := difflib.get_close_matches(typed, names, n=1) or difflib.get_close_matches(typed.lower(), names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Use one of: {', '.join(names)}."


def _type_of(parameter: inspect.Parameter) -> Any:
    kind = parameter.annotation
    if kind is parameter.empty:
        kind = {bool: bool, int: int | float, float: float, str: str, list: list, tuple: list}.get(
            type(parameter.default), Any
        )
    return kind.__value__ if isinstance(kind, typing.TypeAliasType) else kind


def _explain(key: str, value: object, kind: object, problem: str) -> str:
    """Word a validation error for the user, without the value, which may be a secret."""
    problem = problem.replace("`$", f"`{key}").replace("`", "").replace(" | null", "").replace(" - at", ", at")
    if isinstance(value, str) and problem.startswith("Expected array"):
        return f'{problem}. Write a list: {key} = ["..."].'
    if isinstance(value, str) and problem.startswith(("Expected int", "Expected float", "Expected bool")):
        return f"{problem}. Write it without quotes or a unit."
    if unknown := re.match(r"Object contains unknown field (.*?)(?:, at|$)", problem):
        if unknown[1][:1].isdigit():  # TOML has read gpt-5.5 as the key 5 in the table gpt-5
            return f"{problem}. Put a name with a dot in quotes."
        return f"It has no {unknown[1]}. {suggestion(unknown[1], list(_field_names(kind)))}"
    return f"{problem}. See docs/plugins.md."


def _field_names(kind: object) -> Iterator[str]:
    yield from getattr(kind, "__struct_fields__", ())
    for inner in typing.get_args(kind):
        yield from _field_names(inner)
