"""What is new in a request as plain text to edit, and the request that the edited text stands for.

Whatever the user leaves alone keeps its bytes, even a line that has characters which the form had to spell out.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import attrs

from mitmcodex.conversation.retargeting import effort_of, with_effort
from mitmcodex.protocol.items import Item, first_unanswered, is_injected
from mitmcodex.protocol.jsontext import as_list, as_object
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import decode_saved, one_line, printable

SETTINGS = ("model", "effort")
_HELP = "# Change the settings, or the text under a heading. Leave the headings as they are."

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_TEXT_IN_JSON = re.compile(rb'("(?:text|output|content)": ?)(%b)' % _STRING)
_STRING_OR_BREAK = re.compile(rb"(%b)|\n(?!\Z)" % _STRING)


class BadForm(ValueError):
    """An edit cannot be used. The message says what to mend."""


@attrs.frozen
class _Text:
    title: str
    text: str
    index: int
    path: tuple[str | int, ...]


@attrs.frozen(slots=False)
class Form:
    request: Request

    @cached_property
    def _texts(self) -> list[_Text]:
        items = self.request.items
        new = range(first_unanswered(items), len(items))
        chosen = [index for index in new if not is_injected(items[index])] or new
        return [text for index in chosen for text in _editable_texts(items[index], index)]

    @cached_property
    def _headings(self) -> list[str]:
        """A heading for each text, with a rule longer than any line in the texts that looks like one."""
        runs = (len(run) for each in self._texts for run in re.findall(r"^=+(?= \d)", each.text, re.MULTILINE))
        rule = "=" * (max([2, *runs]) + 1)
        return [f"{rule} {text.title} {rule}" for text in self._texts]

    @property
    def texts(self) -> list[str]:
        return [each.text for each in self._texts]

    def text(self) -> str:
        lines = [_HELP, f"model: {one_line(self.request.model)}", f"effort: {one_line(effort_of(self.request))}"]
        for heading, each in zip(self._headings, self._texts, strict=True):
            lines += ["", heading, printable(each.text)]
        return "\n".join(lines) + "\n"

    def filled(self, text: str) -> Request:
        """Return the request that an edited form stands for. Raises `BadForm`."""
        lines = decode_saved(text.encode(errors="backslashreplace")).split("\n")
        bare, starts = [line.rstrip() for line in lines], [-1]
        for heading in self._headings:
            if heading not in bare[starts[-1] + 1 :]:
                raise BadForm(f"the heading `{heading}` is missing. Put it back")
            starts.append(bare.index(heading, starts[-1] + 1))
        head, *bodies = (lines[start + 1 : stop] for start, stop in itertools.pairwise([*starts, len(lines)]))
        new = {each: _restored("\n".join(body), each.text) for each, body in zip(self._texts, bodies, strict=True)}
        request = self._with_texts(new.__getitem__)
        for line in head:
            name, _, value = line.strip().partition(":")
            if name and not name.startswith("#"):
                request = with_setting(request, name.strip().lower(), value.strip().strip("\"'"))
        return request

    def spread(self, body: bytes) -> bytes:
        """Put each of the form's texts on a line of its own in the request's JSON. `gathered` undoes it."""
        for index in dict.fromkeys(each.index for each in self._texts):
            before, item, after = body.rpartition(self.request.items[index].raw)
            body = before + _TEXT_IN_JSON.sub(rb"\1\n\2\n", item) + after
        return body

    def with_last_text(self, text: str) -> Request:
        if not self._texts:
            raise BadForm("this turn has no new text")
        return self._with_texts(lambda each: text if each is self._texts[-1] else each.text)

    def replacing(self, old: str, new: str) -> Request:
        if not (old and any(old in each.text for each in self._texts)):
            raise BadForm(f"the new items do not have the text {one_line(old, 60)!r}")
        return self._with_texts(lambda each: each.text.replace(old, new))

    def _with_texts(self, new_text: Callable[[_Text], str]) -> Request:
        changed: dict[int, Any] = {}
        for each in self._texts:
            if (text := new_text(each)) != each.text:
                holder = changed.setdefault(each.index, self.request.items[each.index].json())
                for step in each.path[:-1]:
                    holder = holder[step]
                holder[each.path[-1]] = text
        items = (Item.of(changed[at]) if at in changed else item for at, item in enumerate(self.request.items))
        return attrs.evolve(self.request, items=tuple(items)) if changed else self.request


def gathered(body: bytes) -> bytes:
    """Undo `Form.spread`. A line break that the user typed inside a text becomes a part of that text."""
    return _STRING_OR_BREAK.sub(lambda found: (found[1] or b"").replace(b"\n", rb"\n"), body)


def with_setting(request: Request, name: str, value: str) -> Request:
    """Set the request's model or effort, unless `value` is empty. Raises `BadForm`."""
    if name not in SETTINGS:
        raise BadForm(f"{one_line(name, 40)!r} is not a setting. There are only {' and '.join(SETTINGS)}")
    if value in ("", one_line(request.model if name == "model" else effort_of(request))):
        return request
    if not re.fullmatch(r"[!-~]+", value):
        raise BadForm(f"{one_line(value, 40)!r} is not the name of any {name}")
    return request.with_fields(model=value) if name == "model" else with_effort(request, value)


def _editable_texts(item: Item, index: int) -> Iterator[_Text]:
    data = item.json()
    key = "output" if item.is_tool_output else "content"
    name = f"{index + 1}. {one_line('tool output' if item.is_tool_output else item.role or item.type, 40)}"
    if isinstance(data.get(key), str):
        yield _Text(name, data[key], index, (key,))
    parts = as_list(data.get(key))
    for place, part in enumerate(parts):
        if isinstance(text := as_object(part).get("text"), str):
            yield _Text(f"{name}, part {place + 1}" if parts[1:] else name, text, index, (key, place, "text"))


def _restored(edited: str, original: str) -> str:
    """Undo the form's spelling in an edited text, and keep the original's final line breaks, which editors change."""
    lines = {printable(line): line for line in original.split("\n")}
    if (edited := edited.rstrip("\n")) == printable(original).rstrip("\n"):
        return original
    ending = original[len(original.rstrip("\n")) :]
    spelled = {spelling: char for char in set(original) if (spelling := printable(char)) not in original}

    def unspelled(line: str) -> str:
        for spelling, char in spelled.items():
            line = line.replace(spelling, char)
        return line

    return "\n".join(lines.get(line) or unspelled(line) for line in edited.split("\n")) + ending
