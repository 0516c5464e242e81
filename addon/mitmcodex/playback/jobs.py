"""Read a history as jobs: each call of the model's, with all that came of it, however many polls that took.

Exit codes are collected for the call as a whole. So they are compared even where `actions` cannot tell which command
of a script each belongs to, as in a loop.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import attrs

from mitmcodex.actions import calls, outputs
from mitmcodex.actions.action import Status
from mitmcodex.actions.calls import Call, Step
from mitmcodex.actions.outputs import Result
from mitmcodex.actions.patches import BEGIN, END
from mitmcodex.actions.scripts import Script
from mitmcodex.playback.varying import HANDLE
from mitmcodex.protocol.items import COMPACTIONS, Item

NO_SESSION = "0"
"""A script polls this in place of a command that had already ended."""
_TERMINATES = re.compile(r'"terminate":\s*true').search
_PATCH = re.compile(rf"{re.escape(BEGIN)}.*?(?:{re.escape(END)}|\Z)", re.DOTALL)


@attrs.define(eq=False)
class Run:
    """How one command, patch or tool of a job stands."""

    status: Status = "unknown"
    exit_code: int | None = None
    session: str = ""
    """Its id, if it was ever seen running."""
    part: int = 0
    """Which of the job's `parts` its output goes to."""
    step: int | None = None
    """Which of the call's steps started it, if that is known."""
    is_printed: bool = True
    """False if its script kept the result to itself, and only its session gave it away."""
    has_exited: bool = False
    """Whether Codex says that it is over, though no poll has fetched its exit code."""
    is_lost: bool = False
    """Whether Codex refused a poll of it, so that its exit code will never come."""
    is_interrupted: bool = False
    """Whether the model has typed Ctrl-C into it."""

    @property
    def is_running(self) -> bool:
        return self.status == "running"

    @property
    def has_ended(self) -> bool:
        return self.status in ("ok", "failed")


@attrs.define(eq=False, repr=False)
class Job:
    call: Item
    asked: Call
    is_poll: bool = False
    """Whether it only asks about earlier jobs."""
    targets: dict[int, Run] = attrs.field(factory=dict)
    """For each step that polls or types, the command that it is about."""
    awaited: "Job | None" = None
    """For a `wait`, the script that it is about."""
    is_answered: bool = False
    script_status: Status = "unknown"
    cell: str = ""
    """Its id, while it is a script that still runs."""
    runs: list[Run] = attrs.field(factory=list)
    parts: list[str] = attrs.field(factory=list)
    """What it printed, without Codex's wrapping."""
    _results_seen: int = 0

    @property
    def is_running(self) -> bool:
        return bool(self.cell) or any(run.is_running for run in self.runs)

    @property
    def is_interrupted(self) -> bool:
        return any(run.is_interrupted for run in self.runs)

    @property
    def output(self) -> str:
        return "\n".join(part.rstrip("\n") for part in self.parts if part.strip())

    @property
    def commands(self) -> int:
        """How many commands it starts, at the least."""
        return sum(action.kind == "command" or action.is_computed for action in self.asked.actions)

    @property
    def name(self) -> str:
        if self.asked.script and any(action.is_computed for action in self.asked.actions):
            return _PATCH.sub("...", self.call.text)  # only the script says what it runs, and a patch would bury that
        return "; ".join(action.text for action in self.asked.actions) or f"{self.call.name} {self.call.text}"

    def next_steps(self, count: int) -> list[int | None]:
        """Return the step behind each of the next `count` results that its script prints, or None if unsure."""
        steps = self.asked.steps
        printing = sorted(
            (step.nested.printed_at, index)
            for index, step in enumerate(steps)
            if step.nested and step.has_exit_code and step.nested.printed_at is not None
        )
        order = [index for _, index in printing][self._results_seen :]
        self._results_seen += count
        if len(steps) == 1:
            return [0] * count
        return [order[place] if place < len(order) else None for place in range(count)]


@attrs.define(eq=False, repr=False)
class Work:
    """The jobs of one history."""

    jobs: list[Job] = attrs.field(factory=list)
    _by_id: dict[str, Job] = attrs.field(factory=dict)
    _sessions: dict[str, tuple[Job, Run]] = attrs.field(factory=dict)
    _owners: dict[Run, Job] = attrs.field(factory=dict)
    _cells: dict[str, Job] = attrs.field(factory=dict)
    _listed: dict[str, bool] | None = None
    _last_script: Job | None = None
    """The latest that may have started a command without saying so."""

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Work":
        work = cls()
        for item in items:
            if item.is_tool_call:
                work._start(item)
            elif item.is_tool_output and (job := work.job_of(item)):
                work._answer(job, item)
            elif item.type in COMPACTIONS:
                work._last_script = None
            elif is_session_list(item):
                work._list(outputs.sessions_listed(item.text))
        return work

    def job_of(self, item: Item) -> Job | None:
        """Return the job that a call or an output belongs to."""
        return self._by_id.get(item.call_id) if item.is_tool_call or item.is_tool_output else None

    def preview(self, call: Item) -> Job:
        """Read a call that would come next, and change nothing."""
        job = Job(call, asked := _asked(call))
        job.awaited = self._cells.get(asked.cell)
        running = [run for _, run in self._sessions.values() if run.is_running]
        for index, step in enumerate(asked.steps):
            if step.session in self._sessions:
                job.targets[index] = self._sessions[step.session][1]
            elif step.session and not step.session.isdigit() and running and not job.commands:
                job.targets[index] = running[-1]  # an id that an earlier script stored
        only_asks = all(index in job.targets and not step.typed for index, step in enumerate(asked.steps))
        job.is_poll = bool(job.awaited and not _TERMINATES(call.text)) if asked.cell else only_asks
        return job

    def _start(self, call: Item) -> None:
        for step in _asked(call).steps:
            if step.session.isdigit() and step.session != NO_SESSION:
                self._discover(step.session)
        self.jobs.append(job := self.preview(call))
        self._by_id[call.call_id] = job
        for index, run in job.targets.items():
            run.is_interrupted |= "\x03" in job.asked.steps[index].typed

    def _answer(self, job: Job, output: Item) -> None:
        job.is_answered = True
        if script := job if job.asked.script else job.awaited:
            self._take_printed(script, output)
        elif job.asked.cell:  # its script is from before a compaction
            self._take_printed(job, output)
        else:
            for index, result in enumerate(_results(output)[: len(job.asked.steps)]):
                if not (result.is_wrapped or job.commands or job.asked.steps[index].session):
                    result = attrs.evolve(result, status="ok")
                self._take(job, index, result)

    def _take_printed(self, job: Job, output: Item) -> None:
        state, printed = _printed(output, job.asked.script or Script())
        if state.is_wrapped:  # else the script has called `notify`, and goes on
            job.script_status, job.cell = state.status, state.handle
        if state.handle:
            self._cells[state.handle] = job
        if job.commands:
            self._last_script = job
        for text, results in printed:
            for index, result in zip(job.next_steps(len(results)), results, strict=True):
                is_repeat = result.body == text and job.parts[-1:] == [text]  # several codes in one text
                self._take(job, index, attrs.evolve(result, body="") if is_repeat else result)
            if not results:
                self._take_bare(job, text)
        if job.is_poll and self._listed is None and not (job.cell or any(results for _, results in printed)):
            for run in (run for run in job.targets.values() if run.is_running):
                run.status = "unknown"  # nothing says any more whether it runs

    def _take_bare(self, job: Job, text: str) -> None:
        """Take in a text that holds no result."""
        if job.is_poll and job.targets and job.script_status != "failed":
            self._add_output(next(iter(job.targets.values())), text)
            return
        job.parts.append(text)
        if job.commands and b"session_id" in job.call.raw:
            for session in filter(None, (match["number"] for match in HANDLE.finditer(text))):
                self._discover(session)

    def _take(self, job: Job, index: int | None, result: Result) -> None:
        steps = job.asked.steps
        step = steps[index] if index is not None else Step()
        if step.session == NO_SESSION:
            return
        run = job.targets.get(index) if index is not None else None
        if run is None and job.runs and job.runs[-1].is_running and _polls_by_itself(job):
            run = job.runs[-1]
        if run and (result.exit_code is not None or result.handle):
            run.status, run.exit_code = result.status, result.exit_code
            self._add_output(run, result.body)
        elif run and job.is_poll:
            if run.is_running and result.status == "failed":
                run.status, run.is_lost = "unknown", True
        else:
            job.parts.append(result.body)
            self._add(job, Run(result.status, result.exit_code, result.handle, len(job.parts) - 1, index))

    def _add(self, job: Job, run: Run) -> None:
        job.runs.append(run)
        self._owners[run] = job
        if run.session:
            self._sessions[run.session] = job, run

    def _add_output(self, run: Run, text: str) -> None:
        self._owners[run].parts[run.part] += text

    def _discover(self, session: str) -> None:
        """Give a session that no result has named to the script that must have started it."""
        if session not in self._sessions and (job := self._last_script):
            job.parts = job.parts or [""]
            self._add(job, Run("running", None, session, len(job.parts) - 1, is_printed=False))

    def _list(self, listed: dict[str, bool]) -> None:
        for session in listed:
            self._discover(session)
        for session, (_, run) in self._sessions.items():
            if session in listed and not run.has_ended:
                run.status, run.has_exited = "running", listed[session]
            elif run.is_running and session in (self._listed or ()):
                run.status = "unknown"
        self._listed = listed


def is_session_list(item: Item) -> bool:
    return item.role == "developer" and outputs.SESSION_LIST.encode() in item.raw[:400]


def _polls_by_itself(job: Job) -> bool:
    """Whether a script polls a command that it has started."""
    return bool(job.commands) and any(step.session and not step.session.isdigit() for step in job.asked.steps)


@lru_cache(maxsize=4096)  # every turn repeats the items before it
def _asked(call: Item) -> Call:
    return calls.read(call)


@lru_cache(maxsize=4096)
def _results(output: Item) -> list[Result]:
    return outputs.results_of(output)


def _printed(output: Item, script: Script) -> tuple[Result, list[tuple[str, list[Result]]]]:
    """Return how a script stands, and each text that it printed, with the results in it."""
    return _read_printed(output, attrs.evolve(script, calls=()))


@lru_cache(maxsize=4096)
def _read_printed(output: Item, script: Script) -> tuple[Result, list[tuple[str, list[Result]]]]:
    state, texts = outputs.script_result(output)
    return state, [(text, outputs.printed_results([text], script)) for text in texts]
