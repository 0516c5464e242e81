"""Pass over the recorded polls that the live run does not need, and add the waits that it does need.

A wait is an extra turn, and it is a miss once `codex_replay_timeout` has passed. Where the recording does not show that
the command ended, the replay waits only `codex_replay_wait`, and then goes on. That is so for a server, and for a
script that hid its running command in a cassette with no `matching` line, which lacks Codex's lists of them.

No turn can come inside a script that has several steps, loops or acts on a result. `hasty_scripts` finds those, and
`waiting.with_time` adds to each of their commands: a poll to its end if it is sure to end, or else the longest yield.
"""

import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence

import attrs

from mitmcodex.playback import endings, subagents, values, waiting
from mitmcodex.playback.finding import Finder, Fit
from mitmcodex.playback.jobs import Job
from mitmcodex.playback.recorded import RecordedTurn
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.text import one_line
from mitmcodex.secrets.patterns import masked

_LONGEST_POLL, _SHORTEST_POLL = 30.0, 5.0
"""Seconds. Codex waits no less than the shortest, whatever a poll asks for."""
_LISTS_SESSIONS = 177
"""The first minor version of Codex that is known to tell the model which commands still run."""
_USES_RESULT = re.compile(r"exit_code\s*(?:[!=]=|[<>]|\)\s*(?:throw|\{)|\?[^?.])|JSON\.parse\(").search
_MOST_POLLS = 200
"""For one thing. Only a client that answers a poll without waiting gets that far."""


@attrs.frozen
class Wait:
    """Something that the recording had by this turn, and the live run does not have yet."""

    subject: object
    call: Callable[[float], Item]
    """Makes the call that waits for it for so many seconds."""
    complaint: str = ""
    """What a miss says at the limit. Without one, the replay goes on then."""
    is_brief: bool = False
    """Whether it must take turns with others."""
    is_for_mail: bool = False


@attrs.define(eq=False, repr=False)
class Clock:
    """Keeps how long each thread has waited for each thing."""

    _waited: dict[tuple[str, object], tuple[float, int]] = attrs.field(factory=dict)

    def left(self, thread: str, wait: Wait, limit: float) -> float:
        since, count = self._waited.get((thread, wait.subject), (time.monotonic(), 0))
        return 0 if count >= _MOST_POLLS else limit - (time.monotonic() - since)

    def count(self, thread: str, wait: Wait) -> int:
        return self._waited.get((thread, wait.subject), (0, 0))[1]

    def start(self, thread: str, wait: Wait, limit: float) -> Item:
        """Return the next call for a wait."""
        since, count = self._waited.setdefault((thread, wait.subject), (time.monotonic(), 0))
        self._waited[thread, wait.subject] = since, count + 1
        longest = _SHORTEST_POLL if wait.is_brief else _LONGEST_POLL
        return wait.call(max(1, min(longest, self.left(thread, wait, limit))))


def open_polls(fit: Fit) -> Iterator[Wait]:
    """Yield a wait for each script of polls that has not answered yet, since it holds its commands' exit codes."""
    for job in fit.pairing.live.work.jobs:
        if job.is_poll and job.cell:
            complaint = "a poll had ended by now in the recording"
            yield Wait(job.call.call_id, functools.partial(waiting.wait_for_script, job), complaint)


def waits(fit: Fit) -> Iterator[list[Wait]]:
    """Yield what the live run must wait for before it gets this turn. Of each list, any one thing may be enough."""
    live, turn = fit.pairing.live, fit.turn
    for old, new in fit.pairing.own_jobs:
        complaint = f"`{one_line(masked(new.name), 200)}` had ended by now in the recording"
        if new.cell and old.is_answered and not old.cell:
            yield [Wait(new.call.call_id, functools.partial(waiting.wait_for_script, new), complaint)]
        elif runs := endings.overdue(old, new):
            is_sure = turn.tells_sessions or not endings.is_blind(old)
            calls = {run.session: functools.partial(waiting.poll, new, run.session) for run in runs}
            is_brief = len(runs) > 1 or not is_sure
            yield [Wait(session, call, complaint * is_sure, is_brief) for session, call in calls.items()]
        elif new.is_running and old.is_running and _lags(old, new, fit):
            yield [Wait((new.call.call_id, "output"), functools.partial(_ask_about, new), is_brief=True)]
    if unheard := turn.history.unheard(live):
        author = subagents.author(unheard[0])
        subject = unheard[0], len(live.mail.get(author, ()))
        complaint = f"the subagent {author} had reported by now in the recording"
        call = functools.partial(waiting.wait_for_subagent, live.request.items)
        yield [Wait(subject, call, complaint, is_for_mail=True)]


def needless_calls(fit: Fit, following: RecordedTurn | None) -> list[Item]:
    """Return the turn's polls and waits that ask for what the live run has already."""
    recorded, pairing = fit.turn.history, fit.pairing
    still_running = {old for old, new in pairing.jobs if new.cell}
    needless = []
    for call in fit.turn.calls:
        if subagents.is_wait(call):
            is_needed = following is None or bool(following.history.unheard(pairing.live))
        elif recorded.jobs and (job := recorded.work.preview(call)).is_poll:
            lives = [pairing.runs.get(run) for run in job.targets.values()]
            is_needed = job.awaited in still_running if job.awaited else all(run and run.is_running for run in lives)
        else:
            is_needed = True
        needless += [] if is_needed else [call]
    return needless


def ended_sessions(fit: Fit) -> dict[str, int | None]:
    """Return the exit code of each command that the turn's scripts poll, though it has ended in the live run."""
    scripts = (call for call in fit.turn.calls if b"tools.write_stdin" in call.raw)
    polled = (run for call in scripts for run in fit.turn.history.work.preview(call).targets.values())
    lives = {run.session: fit.pairing.runs.get(run) for run in polled}
    ended = {session: run for session, run in lives.items() if not (run and run.is_running)}
    return {session: run.exit_code if run else None for session, run in ended.items()}


def hasty_scripts(fit: Fit, finder: Finder) -> dict[str, bool]:
    """Return the turn's scripts whose commands had all ended, and which would not let playback wait for a slow one.

    Such a script goes on without a command's result, or hides it from a Codex that does not list the running ones.
    Each comes with whether its commands are sure to end by themselves, as a hidden server does not.
    """
    if not (following := finder.following.get(fit.turn)):
        return {}
    version = re.fullmatch(r"0\.(\d{1,4})\..*", fit.pairing.live.request.headers.get("version", ""))
    is_unlisted, call_ids = version and int(version[1]) < _LISTS_SESSIONS, {call.call_id for call in fit.turn.calls}
    hasty = {}
    for job in (job for job in following.history.jobs if job.call.call_id in call_ids and job.asked.script):
        job = finder.at_last(following, job) if job.cell else job
        was_polled = any(run.session and run.is_printed for run in job.runs)
        if not (job.commands and job.is_answered) or job.is_running or (was_polled and not _polls(job)):
            continue
        if _goes_on(job) or (is_unlisted and _hides_session(job)):
            is_told = (following.tells_sessions and not is_unlisted) or not endings.is_blind(job)
            hasty[job.call.text] = is_told and not (_polls(job) or any(run.session for run in job.runs))
    return hasty


def _goes_on(job: Job) -> bool:
    """Whether a script does more after a command than print its result."""
    first, *others = job.asked.steps
    return bool(others or (first.nested and first.nested.may_repeat) or _USES_RESULT(job.call.text))


def _polls(job: Job) -> bool:
    return any(step.session for step in job.asked.steps)


def _hides_session(job: Job) -> bool:
    script = job.asked.script
    return endings.is_blind(job) or bool(script and (script.code_labels or script.code_keys))


def lead_ups(fits: Sequence[Fit], following: dict[RecordedTurn, RecordedTurn]) -> dict[Fit, list[Fit]]:
    """Map each turn that does something to the turns before it that only waited."""
    by_turn, chains = {fit.turn: fit for fit in fits}, dict[Fit, list[Fit]]()
    for fit in fits:
        earlier, after = chains.pop(fit, []), following.get(fit.turn)
        if after in by_turn and after and _only_waited(fit.turn, after):
            chains[by_turn[after]] = [*earlier, fit]
        else:
            chains[fit] = earlier
    return {fit: chains[fit] for fit in fits if fit in chains}


def is_overtaken(turn: RecordedTurn, following: RecordedTurn | None) -> bool:
    """Whether a subagent's message came while the model answered, so that Codex asked again by itself."""
    if following is None or turn.calls or not following.history.unheard(turn.history):
        return False
    before, after = turn.history.outline, following.history.outline
    return after[: len(before)] == before and set(after[len(before) :]) <= {"assistant"}


def _only_waited(turn: RecordedTurn, following: RecordedTurn) -> bool:
    work = turn.history.work
    waited = [subagents.is_wait(call) or (bool(work.jobs) and work.preview(call).is_poll) for call in turn.calls]
    return all(waited) if waited else is_overtaken(turn, following)


def _ask_about(job: Job, seconds: float) -> Item:
    if job.cell:
        return waiting.wait_for_script(job, seconds)
    return waiting.poll(job, next(run.session for run in job.runs if run.is_running), seconds)


def _lags(recorded: Job, live: Job, fit: Fit) -> bool:
    """Whether a command that runs on, such as a server, has yet to print what the model went on from."""
    old, new, said = recorded.output, live.output, fit.turn.said
    if len(new.splitlines()) >= len(old.splitlines()):
        return False
    lacking = (word for word in values.WORD.findall(old) if len(word) > 3 and word not in new and values.may_vary(word))
    return not new or any(word not in fit.pairing.printed and values.has_word(said, word) for word in lacking)
