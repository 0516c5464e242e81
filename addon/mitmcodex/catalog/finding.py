"""Find the capture that a name stands for: a file, a recording of the history, a conversation, or `last`.

Only files that can be part of the answer are read, so a name does not wait for the whole catalog.
"""

import heapq
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mitmcodex.captures import history, sources
from mitmcodex.captures.metadata import Unreadable
from mitmcodex.captures.record import CaptureError
from mitmcodex.captures.selection import Pick, Selection, Step
from mitmcodex.captures.threads import MAIN, TITLE, Thread, lineage
from mitmcodex.catalog import listing, scanning
from mitmcodex.catalog.catalog import Catalog, Meter, no_meter
from mitmcodex.catalog.families import Family, Member, families_of
from mitmcodex.catalog.listing import Listed
from mitmcodex.launch.home import codex_home
from mitmcodex.protocol.text import one_line, printable
from mitmcodex.usage.facts import TurnFacts
from mitmcodex.usage.ledger import Ledger

SHORT = 8
"""How many of an id's last characters are printed."""
_LOOKS_LIKE_ID = re.compile(r"[0-9a-f][0-9a-f-]{3,35}").fullmatch
_LISTED = 10


def located(name: str | Path, flows: sources.TurnSource, meter: Meter = no_meter, *, saves: bool = False) -> Path:
    """Return the capture with this name. A file of that name comes first. Raises `CaptureError`.

    Without `saves`, as in a proxy, the catalog is neither written nor waited for.
    """
    if not history.may_be_id(text := str(name)):
        return Path(name).expanduser()
    with Catalog.of(listing.own_files(), flows, meter, saves=saves) as catalog:
        if text == history.LAST:
            return _last(catalog)
        wanted = text.lower() if _LOOKS_LIKE_ID(text.lower()) else text
        files = [file for file in catalog.files if file.is_in_history and file.name.startswith(wanted)]
        files = files if _LOOKS_LIKE_ID(wanted) else []
        threads = _threads_named(catalog, wanted) if len(wanted) >= SHORT or not files else {}
        if len(files) + len(threads) > 1:
            raise CaptureError(_ambiguous(text, files, threads))
        if files:
            return files[0].source
        if found := next((selection(catalog, family, key, text) for key, family in threads.items()), None):
            if found.steps:
                return found
    if not _LOOKS_LIKE_ID(wanted):
        return Path(name)
    raise CaptureError(
        f"Cannot read {name}: no file and no conversation has that name. "
        f"Give a whole id or its last {SHORT} characters, which `mitmcodex sessions` lists."
    )


def selection(catalog: Catalog, family: Family, key: str, name: str = "", *, is_whole: bool = False) -> Selection:
    """Choose the turns of a thread and of all that count under it. `is_whole` first goes up to its conversation."""
    ledger, chosen = Ledger(ranks=False), list[tuple[Member, TurnFacts]]()
    for member in family:
        ledger.start_file(member.file.path)
        chosen += [(member, facts) for facts in catalog.facts(member) if ledger.add(facts) or _is_idle(facts)]
    threads = {member.key: member.strand.described for member in family} | ledger.close().threads
    key = lineage(key, threads)[-1] if is_whole else key
    own = {member.strand.thread for member in family if key in lineage(member.key, threads)}
    by_file: dict[str, list[tuple[Member, TurnFacts]]] = {}
    for member, facts in sorted(chosen, key=lambda each: each[1].number):
        if facts.thread in own:
            by_file.setdefault(member.file.path, []).append((member, facts))
    turns = list(heapq.merge(*by_file.values(), key=lambda each: each[1].at))  # each file keeps its own order
    twins = {(first.spot.file, first.spot.n): twin.spot for first, twin in ledger.twins.items()}
    last, steps = {facts.thread: facts for _, facts in turns}, []
    for member, facts in turns:
        pick = Pick(member.file.source, facts.number, 0 if member.notes.problem else facts.offset)
        twin = twins.get((member.file.path, facts.number))
        steps.append(Step(pick, Pick(Path(twin.file), twin.n) if twin else None, last[facts.thread] is facts))
    return Selection.of(key[-SHORT:] if is_whole else name or key, steps, own - {""})


def _is_idle(facts: TurnFacts) -> bool:
    """Whether a turn belongs to its conversation though no figure counts it."""
    return facts.prewarm or facts.is_replayed


def _last(catalog: Catalog) -> Selection:
    """A file has no turn from after it was last written, so the newest few are enough to look at."""
    latest: tuple[float, str] | None = None
    for file in sorted(catalog.files, key=lambda file: (file.changed_at, file.path), reverse=True):
        if latest and latest[0] > file.changed_at:
            break
        for family in families_of(catalog.notes([file])):
            for member in family:
                is_asked = member.strand.active_at >= 0 and (member.strand.kind != TITLE or member.parent)
                if is_asked and (latest is None or member.strand.active_at > latest[0]):
                    latest = member.strand.active_at, member.key
    if latest is None:
        places = f"{history.history_folder()}, and no rollout in {codex_home()}"
        raise CaptureError(printable(f"There is no recording in {places}. {history.HOW_TO}."))
    key = latest[1]
    return selection(catalog, _threads_named(catalog, key)[key], key, is_whole=True)


def _threads_named(catalog: Catalog, name: str) -> dict[str, Family]:
    """Return each thread whose id is or ends in `name`, with its whole family."""
    unread = [file for file in catalog.files if catalog.known(file) is None]
    sought, searched = {name}, set[str]()
    while True:
        if catalog.notes([file for file in unread if _may_have(file, sought - searched)]):
            unread = [file for file in unread if catalog.known(file) is None]
        searched |= sought
        families = families_of(catalog.at_hand())
        found = {key: family for family in families for key in _ids_in(family) if _is_called(key, name)}
        found = {name: found[name]} if name in found else found
        sought = {key for family in found.values() for key in _ids_in(family)}
        if not (unread and sought - searched):
            return found


def _ids_in(family: Family) -> Iterator[str]:
    return filter(None, (key for member in family for key in (member.key, member.parent)))


def _is_called(key: str, name: str) -> bool:
    return key == name or (len(name) >= SHORT and key.endswith(name))


def _may_have(file: Listed, ids: Collection[str]) -> bool:
    """Whether a file may hold one of these threads or a child of one. A rollout names both in its first lines."""
    needles = [each.encode(errors="replace") for each in ids]
    try:
        if file.is_in_history:
            if any(map(file.threadless_id.endswith, ids)):
                return True
            return any(needle in block for block in scanning.blocks_of(file.source) for needle in needles)
        start = os.fsencode(file.path) + sources.first_lines(file.source)
    except (OSError, Unreadable):
        return False
    return any(needle in start for needle in needles)


def _ambiguous(name: str, files: Sequence[Listed], threads: dict[str, Family]) -> str:
    if not threads:
        return f"Several ids start with {name}: {', '.join(file.name for file in files)}. Give more."
    lines = [f"{file.path}: a recording of the history" for file in files]
    for key, family in threads.items():
        thread = next((each.strand.described for each in family if each.key == key), Thread(kind=MAIN))
        lines.append(f"{key}: {one_line(thread.described, 150)}")
    listed = "".join(f"\n  {line}" for line in lines[:_LISTED]) + "\n  ..." * (len(lines) > _LISTED)
    return printable(f"Several conversations or files have the id {name}. Give one of these in full:{listed}")
