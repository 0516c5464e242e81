"""Let tallies share their equal values. A decoded one has its own copy of each name, which doubles its memory."""

import functools
from sys import intern

from mitmcodex.captures.readings import Reading
from mitmcodex.usage.entry import Spot
from mitmcodex.usage.tally import Sums, Tally


def share_values(sums: Sums) -> None:
    for each in sums.batches:
        each.thread, each.model, each.priced_as = intern(each.thread), intern(each.model), intern(each.priced_as)
        each.account, each.login, each.plan = intern(each.account), intern(each.login), intern(each.plan)
        each.folder, each.project = intern(each.folder), intern(each.project)
        each.quota = tuple(map(_shared_reading, each.quota))
    for loss in sums.losses if isinstance(sums, Tally) else ():
        loss.cause, loss.detail, spot = intern(loss.cause), intern(loss.detail), loss.spot
        loss.spot = Spot(intern(spot.file), spot.n, intern(spot.thread), spot.turn)


@functools.lru_cache(1024)
def _shared_reading(reading: Reading) -> Reading:
    return Reading(intern(reading.limit), intern(reading.window), reading.used, reading.reset_at)
