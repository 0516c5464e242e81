"""Whether a live job has ended as the recorded one did, and what is still to be waited for."""

from collections.abc import Iterator
from itertools import zip_longest

import attrs

from mitmcodex.playback import symptoms
from mitmcodex.playback.jobs import Job, Run

_SCRIPT_ENDINGS = {"ok": "completed", "failed": "failed", "unknown": "was stopped", "running": "was still running"}


@attrs.frozen
class Change:
    """How a job's ending differs. Each text finishes a sentence about the action."""

    recorded: str
    live: str
    action: str = ""
    """Empty if it is not known which of the job's actions is meant."""


def change_in(recorded: Job, live: Job, old_parts: list[str], new_parts: list[str]) -> Change | None:
    """Compare all that the live job has ended with how the recorded one ended at last.

    The parts are the two jobs' outputs, less what may vary.
    """
    if not (recorded.is_answered and live.is_answered):
        return None
    for old, new in _paired_endings(recorded, live):
        if _differs(old, new) and not (_was_unseen(old, new) and symptoms.may_have_failed_too(old_parts, new_parts)):
            return Change(_told(old), _told(new))
    old_status, new_status = recorded.script_status, live.script_status
    if old_status != new_status != "running" and (old_status, new_status) != ("running", "ok"):
        return Change(
            f"ran in a script that {_SCRIPT_ENDINGS[old_status]}", f"its script {_SCRIPT_ENDINGS[new_status]}"
        )
    if old_parts == new_parts:
        return None
    if recorded.is_running and sum(run.is_printed for run in live.runs) < live.commands:  # beside a server, or as one
        sign = symptoms.new_failure("\n".join(old_parts), "\n".join(new_parts))
        return Change("showed no exit code", sign) if sign else None
    if live.is_running or recorded.is_running:
        return None
    if found := symptoms.changed(live.asked.actions, old_parts, new_parts, is_blind=is_blind(recorded, live)):
        return Change("showed no exit code", found[1], found[0])
    return None


def is_blind(*jobs: Job) -> bool:
    """Whether the exit code of some command did not reach the model, as when a script prints only the output."""
    return any(sum(run.has_ended for run in job.runs) < job.commands for job in jobs)


def counterparts(recorded: Job, live: Job) -> list[tuple[Run, Run]]:
    """Pair the runs that are the same command, as far as that can be told."""
    if len(recorded.runs) == len(live.runs):
        return list(zip(recorded.runs, live.runs, strict=True))
    old, new = ([run for run in job.runs if run.is_running] for job in (recorded, live))
    return list(zip(old, new, strict=False))


def overdue(recorded: Job, live: Job) -> list[Run]:
    """Return the live commands of which at least one had ended by this turn of the recording."""
    running = [run for run in live.runs if run.is_running]
    if recorded.cell or not recorded.is_answered:
        return []
    if exited := [run for run in running if run.has_exited]:  # a server that died must not pass for one that runs
        return exited[:1]
    if _is_in_order(recorded, live):
        pairs = counterparts(recorded, live)
        return [new for old, new in pairs if new.is_running and (old.has_exited or not old.is_running)][:1]
    return running if len(running) > sum(run.is_running and not run.has_exited for run in recorded.runs) else []


def action_that_differs(recorded: Job, live: Job) -> str:
    """Name the action of a script that has ended otherwise, or return "" if that cannot be told."""
    pairs = _paired_endings(recorded, live)
    runs = next((pair for pair in pairs if _differs(*pair)), ())
    step = next((run.step for run in reversed(runs) if run and run.step is not None), None)
    actions = live.asked.steps[step].actions if step is not None and step < len(live.asked.steps) else ()
    return actions[-1].text if actions and not actions[-1].is_computed else ""


def _is_in_order(recorded: Job, live: Job) -> bool:
    if len(recorded.runs) != len(live.runs):
        return False
    script, runs = live.asked.script, recorded.runs + live.runs
    return len(live.runs) < 2 or (all(run.is_printed for run in runs) and (not script or script.prints_in_order))


def _paired_endings(recorded: Job, live: Job) -> Iterator[tuple[Run | None, Run | None]]:
    """Pair the endings by their place, or else pair those that are left once equal ones are set aside."""
    if _is_in_order(recorded, live):
        yield from counterparts(recorded, live)
        return
    left, extra = sorted(recorded.runs, key=lambda run: (not run.has_ended, run.status == "ok")), []
    for new in (run for run in live.runs if run.has_ended):
        if same := next((old for old in left if (old.status, old.exit_code) == (new.status, new.exit_code)), None):
            left.remove(same)
        else:
            extra.append(new)
    if live.is_running:
        yield from zip(left + [None] * len(extra), (run for run in extra if run.status == "failed"), strict=False)
    else:
        yield from zip_longest(left, extra)


def _differs(old: Run | None, new: Run | None) -> bool:
    if new and new.is_lost:
        return bool(old and old.has_ended)
    if new is None or new.status == "unknown":
        return bool(old and old.has_ended and old.is_printed and not old.session and not (new and new.session))
    if new.is_running:
        return False
    if old and old.has_ended:
        return old.status != new.status or (
            None not in (old.exit_code, new.exit_code) and old.exit_code != new.exit_code
        )
    return new.status == "failed"


def _was_unseen(old: Run | None, new: Run | None) -> bool:
    """Whether a command had ended in the recording with an exit code that nobody saw."""
    return not old.has_ended and (old.has_exited or not old.is_running) if old else bool(new and not new.is_printed)


def _told(run: Run | None) -> str:
    if run is None or run.status == "unknown":
        return "showed no exit code"
    if run.exit_code is not None:
        return f"ended with exit code {run.exit_code}"
    return {"ok": "succeeded", "failed": "failed", "running": "was still running"}[run.status]
