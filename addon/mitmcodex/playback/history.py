"""A request as playback compares it: what must be as recorded, and apart from that, what depends on time.

The key has the prompts, the answers and the calls. Polls, waits for subagents and subagents' messages are left out of
it, since their number and place change from run to run. So are the outputs, unless their text is to be matched.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

import attrs

from mitmcodex.playback import subagents, waiting
from mitmcodex.playback.jobs import Job, Work, is_session_list
from mitmcodex.playback.matching import OUTPUT, Matcher, MatchKey
from mitmcodex.protocol.items import Item, Items
from mitmcodex.protocol.request import Request

_COMMENTARY = re.compile(rb'"phase":\s*"commentary"').search


@attrs.frozen(eq=False, repr=False)
class History:
    request: Request
    """With only the items that the key is made of."""
    key: MatchKey
    work: Work
    jobs: Sequence[Job]
    """One for each call in `items`. There are none if outputs are matched by their text."""
    items: Items
    """Those that the key is made of, after their like from before the thread's compactions."""
    earlier: int
    """How many of the jobs are from before those compactions."""
    inherited: frozenset[Job]
    """The jobs that a subagent has from its parent."""
    mail: dict[str, list[Item]]
    """The messages from each of its subagents."""

    @classmethod
    def of(cls, request: Request, matcher: Matcher, compacted: Items = ()) -> Self:
        """`compacted` is what the thread's compactions have replaced. A command from there may still be running."""
        sides = [tuple(map(waiting.as_recorded, side)) for side in (compacted, request.items)]
        work = Work() if matcher.compares_text else Work.of(sides[0] + sides[1])
        before, kept = (
            subagents.without_spawning(tuple(_timeless_backwards(side, work, matcher))[::-1]) for side in sides
        )
        mail, name = defaultdict(list), subagents.agent_name(request.items)
        for item in filter(subagents.is_mail, request.items):
            if subagents.recipient(item) == name or not name:
                mail[subagents.author(item)].append(item)
        request, items, task = attrs.evolve(request, items=kept), before + kept, subagents.task_place(before + kept)
        places = {id(item): place for place, item in enumerate(items) if item.is_tool_call}
        jobs = [job for job in work.jobs if id(job.call) in places]
        return cls(
            request=request,
            key=matcher.key(request),
            work=work,
            jobs=jobs,
            items=items,
            earlier=sum(places[id(job.call)] < len(before) for job in jobs),
            inherited=frozenset(job for job in jobs if places[id(job.call)] < task),
            mail=dict(mail),
        )

    @property
    def outline(self) -> tuple[str, ...]:
        """The kind of each entry. It is equal for any two histories that match."""
        return tuple(entry.partition(": ")[0] for entry in self.key.entries if not entry.startswith(OUTPUT))

    def unheard(self, live: "History") -> list[Item]:
        """Return the subagents' messages that this history has, and the live one does not have yet."""
        return [item for author, items in self.mail.items() for item in items[len(live.mail.get(author, ())) :]]


def _timeless_backwards(items: Items, work: Work, matcher: Matcher) -> Iterator[Item]:
    """Yield the items that do not depend on time, the last one first."""
    waits = {item.call_id for item in items if subagents.is_wait(item)}
    polls = {id(job.call) for job in work.jobs if job.is_poll}
    only_waits = False  # whether the response that we are in has called something, and nothing but polls
    calls_more = False
    for item in reversed(items):
        if item.is_tool_call and item.call_id.startswith(waiting.OWN_CALL):
            only_waits = calls_more = False  # it was all of its response
        elif item.is_tool_call:
            is_poll = id(item) in polls or item.call_id in waits
            only_waits, calls_more = is_poll and not calls_more, calls_more or not is_poll
            if not is_poll:
                yield item
        elif item.role == "assistant":
            is_answer = b'"final_answer"' in item.raw or not (only_waits or calls_more or _COMMENTARY(item.raw))
            if is_answer or (matcher.compares_text and not only_waits):
                yield item
        elif item.type != "reasoning":
            only_waits = calls_more = False
            if not _is_timed(item, work, waits, matcher):
                yield item


def _is_timed(item: Item, work: Work, waits: set[str], matcher: Matcher) -> bool:
    if item.is_tool_output:
        return item.call_id in waits or work.job_of(item) is not None
    if subagents.is_mail(item):
        return True
    return not matcher.compares_text and (is_session_list(item) or subagents.is_notification(item))
