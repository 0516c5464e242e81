"""Notice that a thread does the same again and again, with the same result."""

import re
import textwrap
from collections import deque
from collections.abc import Collection, Sequence

import attrs

from mitmcodex.plugins import Action, Turn, without_timings

_LONGEST_CYCLE = 8  # actions
_WAITING_TOOL = re.compile(r"(?:.*(?:\.|__))?(?:wait|sleep)(?:_\w+)?").fullmatch
_PAUSE = re.compile(r"(\d+(?:\.\d+)?)([smh]?)").fullmatch
_TIMER = re.compile(rb"setTimeout\([^,;]{1,80}, *(\d[\d_]{0,12}(?:e\d)?)(?: *\* *(\d{1,9}))?").search
_SHORTEST_WAIT = 5  # seconds
_LATEST_CALLS = 16  # items


@attrs.frozen
class Loop:
    times: int
    actions: tuple[str, ...]
    """The start of each action of one round."""

    @property
    def rule(self) -> str:
        what = "the same action" if len(self.actions) == 1 else f"a cycle of {len(self.actions)} actions"
        return f"{what} ran {self.times} times in a row with the same result"

    @property
    def quoted(self) -> str:
        return ", then ".join(f"`{text}`" for text in self.actions[:3]) + ", ..." * (len(self.actions) > 3)


@attrs.define(eq=False, repr=False)
class Repeats:
    """Follows the actions of one thread within one prompt."""

    _latest: deque[tuple[int, str]] = attrs.field(factory=lambda: deque(maxlen=_LONGEST_CYCLE))
    """The hash of each latest action with its result, and its start."""
    _matched: list[int] = attrs.field(factory=lambda: [0] * _LONGEST_CYCLE)
    """For each length of cycle, how many actions in a row were the same as the one that long before."""
    _ended: int = 0
    _running: dict[str, int] = attrs.field(factory=dict)
    """For each call that was last seen running, how many actions had ended by then."""
    _restarted: tuple[int, Loop] | None = None
    """The hash of a command that has just started and still runs, and how often in a row that has happened."""
    _outputs: int = 0
    _size: int = 0

    def take(self, turn: Turn) -> bool:
        """Count a turn's actions, unless they came before. Returns whether the turn may be part of a loop.

        A poll is not. Nor is a turn that brings outputs again with more after them, such as a subagent's new task.
        """
        actions = turn.reported_actions
        outputs = hash((turn.new_from, *(action.call_id for action in actions)))
        if outputs != self._outputs:
            self._outputs, self._size = outputs, len(turn.items)
            self._count(actions, _pausing_scripts(turn))
        is_restart = bool(actions and self._restarted and self._restarted[1].times > 1)
        return self._size == len(turn.items) and (is_restart or any(action.status != "running" for action in actions))

    @property
    def loop(self) -> Loop | None:
        """The cycle that has just run most often, if any has run twice."""
        if self._restarted and self._restarted[1].times > 1:
            return self._restarted[1]
        rounds = [matched // length + 1 for length, matched in enumerate(self._matched, 1)]
        length = rounds.index(times := max(rounds)) + 1
        return Loop(times, tuple(text for _, text in self._latest)[-length:]) if times > 1 else None

    def _count(self, actions: Sequence[Action], pausing: Collection[str]) -> None:
        for action in actions:
            is_wait = action.call_id in pausing or _is_wait(action)
            is_start = action.status == "running" and action.call_id not in self._running and not is_wait
            self._restarted = self._after_start(action) if is_start else None
            if action.status == "running":
                # To look at something else between two polls of one command is to wait for that command.
                if self._running.get(action.call_id, self._ended) != self._ended:
                    self._forget()
                self._running = dict([*self._running.items(), (action.call_id, self._ended)][-_LONGEST_CYCLE:])
            elif is_wait:
                self._forget()
            else:
                self._add(action)

    def _after_start(self, action: Action) -> tuple[int, Loop]:
        key = _key_of(action)
        earlier = self._restarted[1].times if self._restarted and self._restarted[0] == key else 0
        return key, Loop(earlier + 1, (_start_of(action),))

    def _add(self, action: Action) -> None:
        key = _key_of(action)
        for back, (earlier, _) in enumerate(reversed(self._latest)):
            self._matched[back] = self._matched[back] + 1 if earlier == key else 0
        self._latest.append((key, _start_of(action)))
        self._ended += 1

    def _forget(self) -> None:
        self._latest.clear()
        self._matched = [0] * _LONGEST_CYCLE


def _key_of(action: Action) -> int:
    result = action.status, action.exit_code, without_timings(action.output)
    return hash((action.kind, action.tool, action.source, action.folder, result))


def _pausing_scripts(turn: Turn) -> set[str]:
    """Return the ids of the latest calls whose JavaScript waits on a timer, which is no action of its own."""
    latest = turn.items[max(0, turn.new_from - _LATEST_CALLS) : turn.new_from]
    scripts = (item for item in latest if item.type == "custom_tool_call" and item.name == "exec")
    timers = ((item.call_id, _TIMER(item.raw)) for item in scripts)
    return {
        call_id
        for call_id, timer in timers
        if timer and float(timer[1].replace(b"_", b"")) * int(timer[2] or 1) >= _SHORTEST_WAIT * 1000
    }


def _start_of(action: Action) -> str:
    """Shorten an action's text. Only whole words stay, since a guard would not know half of a secret."""
    start = textwrap.shorten(action.text[:2000], 60, placeholder=" ...", break_long_words=False, break_on_hyphens=False)
    return start if start.strip(" .") else action.tool


def _is_wait(action: Action) -> bool:
    if action.kind == "tool":
        return bool(_WAITING_TOOL(action.tool)) and action.status != "failed"
    if "sleep" not in action.source.lower():  # so that most commands need no parser
        return False
    sleeps = (program for program in action.programs if program.name.lower() in ("sleep", "start-sleep"))
    pauses = (_PAUSE(program.words[-1]) for program in sleeps)
    return any(pause and (pause[2] in ("m", "h") or float(pause[1]) >= _SHORTEST_WAIT) for pause in pauses)
