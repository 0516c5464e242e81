"""Read the JavaScript of an `exec` call: which tools it calls with what, and whose results it prints."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import attrs

from mitmcodex.actions import syntax
from mitmcodex.actions.starting import script_index
from mitmcodex.actions.syntax import text_of, walk

if TYPE_CHECKING:
    from tree_sitter import Node

_MAX_CALLS, _MAX_DEPTH, _LONGEST_SOURCE = 1000, 100, 2000
_REPEATS = ("for_statement", "for_in_statement", "while_statement", "do_statement", "arrow_function")
_FUNCTIONS = ("function_declaration", "function_expression", "method_definition")
_MAY_SKIP = ("if_statement", "switch_statement", "try_statement", "ternary_expression", "binary_expression")
_WAYS_AROUND = ("tools", "eval", "Function", "globalThis")
"""With these a script can call a tool that does not show in it."""
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]{1,6}\}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "v": "\v", "0": "\0", "\n": ""}
_PRINTERS = ("text", "notify")
_CODE_LABEL = re.compile(r"""(?:\\n|["'`}])([^"'`{}\\\n]{2,40}?)(?:\$\{|["']\s*\+\s*)[\w$.\[\]]+\.exit_code\b""")


@attrs.frozen
class Computed:
    """A value that the script makes up as it runs."""

    source: str


@attrs.frozen
class NestedCall:
    tool: str
    argument: object
    """A string or a dictionary as far as it is literal, with `Computed` for the rest."""
    source: str
    """The argument as it was written."""
    is_certain: bool
    """Whether it runs just once, and its failure would fail the script."""
    may_repeat: bool
    is_awaited: bool
    """Whether the script waits for it before it goes on."""
    printed_at: int | None
    """Where the script prints its result, or the exit code in it. None if it does not."""


@attrs.frozen
class Script:
    calls: tuple[NestedCall, ...] = ()
    is_whole: bool = False
    """False if it does not parse, or may call a tool in a way that cannot be followed."""
    code_labels: tuple[str, ...] = ()
    """The words that it prints before an exit code, as in `exit=${r.exit_code}`."""
    code_keys: frozenset[str] = frozenset()
    """The keys under which it puts an exit code, as in `{exit: r.exit_code}`."""
    prints_outputs: bool = False
    """Whether it prints a command's output bare, which may then look like a result."""
    prints_in_order: bool = True
    """False if it prints from callbacks, which run as their commands happen to end."""


def read(source: str) -> Script:
    root = syntax.parse("javascript", source)
    if root is None:
        return Script()
    reader = _Reader(root)
    is_whole = reader.scan(root) and not root.has_error
    labels = tuple(dict.fromkeys(_CODE_LABEL.findall(source))) if "exit_code" in source else ()
    keys = frozenset(reader.code_keys)
    return Script(tuple(reader.calls()), is_whole, labels, keys, reader.prints_outputs, reader.prints_in_order)


def command_spans(text: str) -> list[tuple[int, int]]:
    """Where a script, or a call's JSON arguments, has a string that is a command. A span leaves the quotes out."""
    source = f"({text})" if text.lstrip().startswith("{") else text
    root, data, spans = syntax.parse("javascript", source), source.encode(errors="replace"), []
    for node in walk(root) if root else ():
        key, value = node.child_by_field_name("key"), node.child_by_field_name("value")
        if value and node.type == "pair" and text_of(key).strip("\"'") in ("cmd", "command"):
            literal = value.named_children[-1] if _is_shell_with_script(value) else value
            while literal.type == "binary_expression":
                literal = literal.named_children[0]
            if literal.type in ("string", "template_string"):
                start, end = (len(data[:at].decode()) for at in (literal.start_byte + 1, literal.end_byte - 1))
                spans.append((start - (source != text), end - (source != text)))
    return spans


def option_places(source: str) -> list[int]:
    """Where one more option can be put into each `tools.exec_command({…})` of a script: after its last."""
    data, places = source.encode(errors="replace"), []
    for node in _command_calls(source):
        for options in node.named_children[-1].named_children[:1]:
            if options.type == "object" and (members := [m for m in options.named_children if m.type != "comment"]):
                places.append(len(data[: members[-1].end_byte].decode()))
    return sorted(places)


def command_ends(source: str) -> list[int]:
    """Where each `tools.exec_command(…)` of a script ends."""
    data = source.encode(errors="replace")
    return sorted(len(data[: node.end_byte].decode()) for node in _command_calls(source))


def _command_calls(source: str) -> Iterator["Node"]:
    root = syntax.parse("javascript", source)
    for node in walk(root) if root and not root.has_error else ():
        if node.type == "call_expression" and text_of(node.child_by_field_name("function")) == "tools.exec_command":
            yield node


def _is_shell_with_script(node: "Node") -> bool:
    words = [text_of(word)[1:-1] for word in node.named_children] if node.type == "array" else []
    return script_index(words) == len(words) - 1


@attrs.frozen
class _Context:
    """What is around a node."""

    is_certain: bool = True
    may_repeat: bool = False
    printer: int | None = None
    """Where the `text(…)` around it starts, unless only an output or the like is taken from it."""
    variable: str = ""
    """The one that gets its value."""
    depth: int = 0
    is_in_promise: bool = False


@attrs.define
class _Reader:
    root: "Node"
    prints_outputs: bool = False
    prints_in_order: bool = True
    code_keys: set[str] = attrs.field(factory=set)
    _found: list[tuple[str, "Node | None", _Context]] = attrs.field(factory=list)
    _printed: dict[str, int] = attrs.field(factory=dict)
    """For each variable that is printed whole or for its exit code, where that first happens."""
    _printed_outputs: set[str] = attrs.field(factory=set)
    _strings: dict[int, str] = attrs.field(factory=dict)
    """By node, since many calls may use one constant."""

    @cached_property
    def constants(self) -> dict[str, "Node"]:
        return _constants(self.root)

    def scan(self, root: "Node") -> bool:
        """Note the calls and what is printed. Returns whether every way to a tool was followed."""
        is_whole, pending = True, [(root, _Context())]
        while pending:
            node, context = pending.pop()
            if context.depth > _MAX_DEPTH or len(self._found) > _MAX_CALLS:
                is_whole = False
            elif node.type == "call_expression" and (tool := self._tool_of(node.child_by_field_name("function"))):
                arguments = node.child_by_field_name("arguments")
                self._found.append((tool, arguments, context))
                inside = _Context(context.is_certain, context.may_repeat, depth=context.depth + 1)
                pending += [(arguments, inside)] if arguments else []
            elif node.type in ("identifier", "shorthand_property_identifier"):
                is_whole &= (name := text_of(node)) not in _WAYS_AROUND and "\\" not in name
                self.prints_in_order &= not (context.is_in_promise and name in _PRINTERS)
                if context.printer is not None:
                    self._printed.setdefault(name, node.start_byte)
            else:
                pending += reversed(list(self._children(node, context)))
        return is_whole

    def calls(self) -> Iterator[NestedCall]:
        """A variable that is never printed by its name may be a list, whose members a loop prints."""
        variables = {context.variable for _, _, context in self._found}
        indirect = min((at for name, at in self._printed.items() if name not in {*variables, "JSON"}), default=None)
        for tool, arguments, context in self._found:
            first = (
                next((child for child in arguments.named_children if child.type != "comment"), None)
                if arguments
                else None
            )
            printed_at = self._printed.get(context.variable, context.printer)
            if printed_at is None and context.variable not in self._printed_outputs:
                printed_at = indirect
            argument = self._value(first, 0) if first else {}
            around = arguments and arguments.parent and arguments.parent.parent
            is_awaited = bool(around and around.type == "await_expression")
            facts = context.is_certain, context.may_repeat, is_awaited, printed_at
            yield NestedCall(tool, argument, _source(first), *facts)

    def _children(self, node: "Node", outer: _Context) -> Iterator[tuple["Node", _Context]]:
        kind, children = node.type, node.named_children
        may_repeat = outer.may_repeat or kind in _REPEATS or kind in _FUNCTIONS
        is_certain = outer.is_certain and not may_repeat and kind not in _MAY_SKIP
        context = _Context(is_certain, may_repeat, outer.printer, outer.variable, outer.depth + 1, outer.is_in_promise)
        if kind == "call_expression" and (function := _source(node.child_by_field_name("function"))):
            if function in _PRINTERS:
                self.prints_in_order &= not context.is_in_promise
                yield from ((child, attrs.evolve(context, printer=node.start_byte)) for child in children[1:])
                return
            if function.endswith((".then", ".all", ".allSettled", ".any", ".race")):
                context = attrs.evolve(context, is_in_promise=True)
            if function.endswith((".allSettled", ".catch", ".any", ".race")):
                context = attrs.evolve(context, is_certain=False)
        elif kind == "pair" and _source(children[-1]).endswith(".exit_code"):
            self.code_keys.add(_source(children[0]).strip("\"'"))
        elif kind == "object" and "exit_code" in map(_source, children):
            self.code_keys.add("exit_code")
        elif kind == "member_expression" and context.printer is not None:
            if text_of(node.child_by_field_name("property")) == "output":
                self.prints_outputs |= node.parent is None or node.parent.type != "pair"
                self._printed_outputs.add(_source(node.child_by_field_name("object")))
                context = attrs.evolve(context, printer=None)
        elif kind == "variable_declarator" and len(children) == 2:
            names, value = children
            if names.type != "identifier":  # a default value in it may call a tool
                yield names, attrs.evolve(context, is_certain=False, printer=None)
            listed = _awaited_list(value) if names.type == "array_pattern" else None
            if listed and len(listed) == len(names.named_children):
                pairs = zip(names.named_children, listed, strict=True)
                yield from ((each, attrs.evolve(context, variable=_source(name))) for name, each in pairs)
            else:
                yield value, attrs.evolve(context, variable=_source(names))
            return
        yield from ((child, context) for child in children)

    def _tool_of(self, function: "Node | None") -> str:
        owner = function.child_by_field_name("object") if function else None
        if not (function and owner and owner.type == "identifier" and owner.text == b"tools"):
            return ""
        if index := function.child_by_field_name("index"):
            return name if isinstance(name := self._value(index, 0), str) else ""
        return text_of(function.child_by_field_name("property"))

    def _value(self, node: "Node", depth: int) -> object:
        """A literal, or a constant that was declared as one. Nothing is evaluated."""
        if node.id in self._strings:
            return self._strings[node.id]
        kind, children = node.type, [child for child in node.named_children if child.type != "comment"]
        if depth > 8:
            return Computed(_source(node))
        if kind in ("string", "template_string") and _is_plain(node):
            return self._strings.setdefault(node.id, unescaped(text_of(node)[1:-1]))
        if kind == "call_expression" and _source(children[0]) == "String.raw" and _is_plain(children[-1]):
            return text_of(children[-1])[1:-1]
        if kind == "number":
            return text_of(node)
        if kind in ("identifier", "shorthand_property_identifier") and (declared := self.constants.get(text_of(node))):
            if declared.type != "object":  # whose members may change
                return self._value(declared, depth + 1)
        if kind == "object" and (members := [self._member(child, depth + 1) for child in children]):
            if all(key is not None for key, _ in members):
                return dict(members)
        return {} if kind == "object" and not children else Computed(_source(node))

    def _member(self, node: "Node", depth: int) -> tuple[str | None, object]:
        """A spread or a computed key has no name, and may replace any other member."""
        if node.type == "shorthand_property_identifier":
            return text_of(node), self._value(node, depth)
        key, value = node.child_by_field_name("key"), node.child_by_field_name("value")
        if not (key and value and key.type in ("property_identifier", "string")):
            return None, None
        return unescaped(text_of(key).strip("\"'")), self._value(value, depth)


def unescaped(literal: str) -> str:
    """The text of a JavaScript or JSON string, given without its quotes. It may be cut anywhere."""

    def character(escape: re.Match[str]) -> str:
        digits = escape[1][1:].strip("{}")
        return chr(min(int(digits, 16), 0x10FFFF)) if digits else _ESCAPED.get(escape[1], escape[1])

    return _ESCAPE.sub(character, literal).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _constants(root: "Node") -> dict[str, "Node"]:
    """The value of each name that the script binds just once, and never assigns to."""
    values: dict[str, Node] = {}
    bindings: Counter[str] = Counter()
    for node in walk(root):
        if node.type == "variable_declarator" and (value := node.child_by_field_name("value")):
            if (name := node.child_by_field_name("name")) and name.type == "identifier":
                values[text_of(name)] = value
        for field in ("name", "parameter", "parameters", "left") if node.type != "binary_expression" else ():
            if (bound := node.child_by_field_name(field)) and bound.end_byte - bound.start_byte < _LONGEST_SOURCE:
                bindings.update(re.findall(r"[\w$]+", text_of(bound)))
    return {name: value for name, value in values.items() if bindings[name] == 1}


def _awaited_list(value: "Node") -> list["Node"] | None:
    """The members of the list in `await Promise.all([…])`."""
    call = value.named_children[-1] if value.type == "await_expression" and value.named_children else value
    arguments = call.child_by_field_name("arguments")
    if arguments and _source(call.child_by_field_name("function")) == "Promise.all":
        return next((child.named_children for child in arguments.named_children if child.type == "array"), None)
    return None


def _is_plain(literal: "Node") -> bool:
    return literal.type != "arguments" and all(child.type != "template_substitution" for child in literal.children)


def _source(node: "Node | None") -> str:
    return "…" if node and node.end_byte - node.start_byte > _LONGEST_SOURCE else text_of(node)
