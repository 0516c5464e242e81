"""What a thread is called, what kind it is, and which one it came from.

One request tells nearly all of it. The title is the exception: Codex asks for it in a hidden thread that names no
parent, and only the prompt that it quotes ties the two together.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from cachetools import LRUCache

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import PASSTHROUGH, Item, is_typed, typed_text
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.text import one_line
from mitmcodex.secrets.finding import hidden

MAIN, SUBAGENT, REVIEW, FORK, SIDE_CHAT, TITLE = "main", "subagent", "review", "fork", "side chat", "title request"

_NAME_WIDTH = 60
_LONGEST_SECRET = 4096
_WIDEST = 200
"""Excerpts up to this width look at the same text, whose secrets are then found only once."""
_QUOTED_PROMPT = "User prompt:\n"
_REMEMBERED = 4096
_EDITORS_HEADING = re.compile(r"^## My request(?: for \w+)?:", re.MULTILINE)


@attrs.frozen
class Thread:
    id: str = ""
    name: str = ""
    """Its title, or else its first prompt or its agent's name. Empty before the first prompt."""
    kind: str = ""
    """Empty if it is not known."""
    parent: str = ""
    titled: bool = False

    @property
    def described(self) -> str:
        parent = f"of {self.parent}" if self.parent else ""
        return " ".join(filter(None, (self.kind, self.name and f'"{self.name}"', parent)))

    @classmethod
    def of(cls, request: Request) -> "Thread":
        """Describe a request's thread. A title request is named by the prompt that it quotes, and has no parent yet."""
        facts = request.turn_metadata
        kind = thread_kind(facts, request.headers.get("x-openai-subagent", ""))
        parent = as_text(facts.get("parent_thread_id")) or as_text(facts.get("forked_from_thread_id"))
        parent = parent or request.headers.get("x-codex-parent-thread-id", "")
        agent = as_text(facts.get("agent_name")).removeprefix("/root").lstrip("/")
        name = agent or _first_prompt(request, is_inherited=bool(parent))
        if kind == TITLE:
            name = name.partition(_QUOTED_PROMPT)[2] or name
        return cls(one_line(request.thread), excerpt(own_words(name), _NAME_WIDTH), kind, one_line(parent))


@attrs.define(eq=False)
class ThreadBook:
    """Remembers recent threads, so that a name outlasts compaction, and a title reaches the thread that it is for."""

    _threads: LRUCache[str, Thread] = attrs.field(factory=lambda: LRUCache(_REMEMBERED))
    _by_prompt: LRUCache[str, str] = attrs.field(factory=lambda: LRUCache(_REMEMBERED))
    _early_titles: LRUCache[str, str] = attrs.field(factory=lambda: LRUCache(_REMEMBERED))
    """Titles by their prompt. In a capture, a title request may end before the turn that caused it."""

    def get(self, thread_id: str) -> Thread | None:
        return self._threads.get(thread_id)

    def add(self, thread: Thread) -> Thread:
        """Note a thread, and return it with all that is known. It keeps its first name until it has a title."""
        if not (thread.id and thread.name):
            return self._threads.get(thread.id, thread)
        if thread.id not in self._threads and thread.kind != TITLE:
            self._by_prompt[thread.name] = thread.id
            if title := self._early_titles.pop(thread.name, ""):
                thread = attrs.evolve(thread, name=title, titled=True)
        if thread.titled:
            self._threads[thread.id] = thread
        thread = self._threads.setdefault(thread.id, thread)
        if thread.kind == TITLE and not thread.parent:
            thread = self._threads[thread.id] = attrs.evolve(thread, parent=self._by_prompt.get(thread.name, ""))
        return thread

    def take_title(self, asking: Thread, output: Sequence[Item]) -> None:
        """Give the title in the answer to a title request to the thread that it is for."""
        self.give_title(asking, title_in(output))

    def give_title(self, asking: Thread, title: str) -> None:
        if title and (parent := self._threads.get(asking.parent)):
            self._threads[parent.id] = attrs.evolve(parent, name=title, titled=True)
        elif title:
            self._early_titles[asking.name] = title


def lineage(thread: str, threads: Mapping[str, Thread]) -> list[str]:
    """Return a thread and those that it counts under, up to its conversation. A fork counts under none."""
    passed = [thread]
    while (known := threads.get(passed[-1])) and known.kind not in (MAIN, FORK) and known.parent not in ("", *passed):
        passed.append(known.parent)
    return passed


def title_in(output: Sequence[Item]) -> str:
    answers = (jsontext.peek(item.text.encode(errors="replace")) for item in output if item.role == "assistant")
    return excerpt(as_text(next(answers, {}).get("title")), _NAME_WIDTH)


def own_words(prompt: str) -> str:
    """Return a prompt without the open files and selections that an editor puts before it."""
    has_heading = "## My request" in prompt  # over a huge prompt, the pattern would hold up other streams
    return (_EDITORS_HEADING.split(prompt)[-1] if has_heading else prompt).strip() or prompt


def thread_kind(facts: Mapping[str, Any], role: str = "") -> str:
    """Tell a thread's kind from a turn's metadata, or from the start of a rollout."""
    source, role = as_text(facts.get("thread_source")), as_text(facts.get("subagent_kind")) or role
    if source == "thread_title":
        return TITLE
    if source.endswith("side_chat"):
        return SIDE_CHAT
    if role in ("review", "guardian") or source.startswith("guardian"):
        return REVIEW
    if source == "subagent" or facts.get("parent_thread_id") or role not in ("", "compact"):
        return SUBAGENT
    return FORK if facts.get("forked_from_thread_id") or facts.get("forked_from_id") else MAIN


def hidden_start(text: str, width: int) -> str:
    """Return at least what one line of this width shows of a text, with its secrets hidden.

    A secret that starts there gives itself away within the next few lines, so only then is more of the text searched.
    """
    width = max(width, _WIDEST)
    start = text[: width + _LONGEST_SECRET]
    near = found[0] if (found := re.match(rf"(?:\s*+\S){{{width}}}(?:.*\n){{3}}", start)) else start
    return near if "-----" not in near and hidden(near) == near else hidden(start)


def excerpt(text: str, width: int) -> str:
    """The start of captured text, fit for a log: secrets are hidden, and no word is cut that could be kept whole."""
    line = one_line(hidden_start(text, width), width)
    whole_words = line.removesuffix("...").rpartition(" ")[0]
    return f"{whole_words} ..." if len(line) == width and line.endswith("...") and whole_words else line


def _first_prompt(request: Request, is_inherited: bool) -> str:
    """Return a thread's first own prompt. A fork's is told from its parent's by Codex's ids, which sort by time."""
    prompts = filter(is_typed, request.items)
    if not is_inherited:
        return next(map(typed_text, prompts), "")
    typed = list(prompts)
    own = [item for item in typed if _is_later(item, request.thread)]
    compacts = request.items and request.items[-1].type == "compaction_trigger"  # before the fork's own first prompt
    return next(map(typed_text, own if own or compacts else typed[-1:]), "")


def _is_later(item: Item, thread_id: str) -> bool:
    return as_text(as_object(item.json().get(PASSTHROUGH)).get("turn_id")) > thread_id
