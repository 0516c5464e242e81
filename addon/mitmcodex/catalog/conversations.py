"""The conversations in the catalog's files, each with its figures."""

import os
import posixpath
from collections.abc import Sequence
from datetime import UTC, datetime

import attrs

from mitmcodex.captures.threads import MAIN, Thread, lineage
from mitmcodex.catalog.catalog import Catalog
from mitmcodex.catalog.families import Family, families_of
from mitmcodex.catalog.listing import Listed
from mitmcodex.usage.facts import OWN_LOGIN, UNKNOWN
from mitmcodex.usage.ledger import Span
from mitmcodex.usage.tally import Batch, Sums
from mitmcodex.usage.totals import Row, by_conversation, share_projects, sum_of

_COUNTS = ("input", "cached", "output", "reasoning", "cache_write")


@attrs.define(eq=False, repr=False)
class Conversation:
    id: str
    thread: Thread
    family: Family
    members: Family
    """Those of the family that are its own."""
    batches: list[Batch]
    """Its first thread's come first."""
    changed: list[str]
    started_at: float
    last_at: float

    @property
    def files(self) -> list[Listed]:
        return list({member.file.path: member.file for member in self.members}.values())

    @property
    def folder(self) -> str:
        return next((batch.folder for batch in self.batches if batch.folder), "")

    @property
    def project(self) -> str:
        return next((batch.project for batch in self.batches if batch.project), "")

    def was_active(self, span: Span) -> bool:
        return any(batch.last_at >= span.since and batch.at < span.until for batch in self.batches)

    def has_changed(self, path: str) -> bool:
        """Whether it changed this file or one in this folder, named by its whole path or by its end."""
        return _names_any(path, self.changed)

    def row(self) -> Row:
        sums, files, folder = sum_of(self.id, self.batches), self.files, self.folder
        inside = folder.replace("\\", "/").rstrip("/") + "/" if folder else ""
        accounts = (batch.account for batch in self.batches if batch.is_counted)
        prompts = (member.strand.prompt for member in sorted(self.members, key=lambda each: each.strand.first_at))
        return {
            "id": self.id,
            "title": self.thread.name,
            "kind": self.thread.kind or MAIN,
            "path": files[0].path,
            "paths": [file.path for file in files],
            "bytes": sum(file.size for file in files),
            "started_at": _time_text(self.started_at),
            "last_active_at": _time_text(self.last_at),
            "project": self.project or None,
            "folder": folder or None,
            "first_prompt": next(filter(None, prompts), self.thread.name),
            "threads": list(dict.fromkeys(batch.thread for batch in self.batches if batch.thread)),
            "turns": sums["turns"],
            "usage": {name: sums[name] for name in _COUNTS},
            "cost": sums["cost"],
            "unpriced_models": sums["unpriced_models"],
            "accounts": [name for name in dict.fromkeys(accounts) if name not in (OWN_LOGIN, UNKNOWN)],
            "files": [path.removeprefix(inside) for path in self.changed],
        }


def conversations_in(catalog: Catalog) -> list[Conversation]:
    """List them all, with the one that was active last at the end."""
    found: list[Conversation] = []
    threads: dict[str, Thread] = {}
    for family in families_of(catalog.notes(catalog.files)):
        sums = catalog.tally(family, Sums)
        threads |= sums.threads
        members: dict[str, Family] = {}
        for member in family:
            members.setdefault(lineage(member.strand.thread, sums.threads)[-1], []).append(member)
        for key, batches in by_conversation(sums.batches, sums.threads).items():
            batches.sort(key=lambda batch: (batch.thread != key, batch.at))
            own = dict.fromkeys(batch.thread for batch in batches)
            changed = list(dict.fromkeys(path for thread in own for path in sums.changed.get(thread, ())))
            times = min(batch.at for batch in batches), max(batch.last_at for batch in batches)
            thread = sums.threads.get(key) or sums.threads.get(batches[0].thread) or Thread()
            found.append(Conversation(key or family[0].key, thread, family, members[key], batches, changed, *times))
    share_projects([batch for each in found for batch in each.batches], threads)
    return sorted(found, key=lambda each: each.last_at)


def of_project(conversations: Sequence[Conversation], wanted: str) -> list[Conversation]:
    """Keep those in a folder or a repository, named in whole or in part. A repository's root stands for all of it."""
    here = _slashed(os.path.abspath(os.path.expanduser(wanted)))  # noqa: PTH100, PTH111
    batches = (batch for each in conversations for batch in each.batches)
    projects = {batch.project for batch in batches if _slashed(batch.folder) == here}

    def is_wanted(batch: Batch) -> bool:
        return batch.project in projects or _names_any(wanted, [batch.project, batch.folder], ignores_case=True)

    return [each for each in conversations if any(map(is_wanted, each.batches))]


def _names_any(wanted: str, paths: Sequence[str], *, ignores_case: bool = False) -> bool:
    """Whether a path is the wanted one or lies inside it. That is taken from here, or as any part of a path."""
    here = _slashed(os.path.abspath(os.path.expanduser(wanted))).rstrip("/") + "/"  # noqa: PTH100, PTH111
    part = f"/{_slashed(wanted).strip('/')}/"
    for path in filter(None, paths):
        whole = path.replace("\\", "/") + "/"
        if whole.startswith(here) or (part.lower() in f"/{whole.lower()}" if ignores_case else part in f"/{whole}"):
            return True
    return False


def _slashed(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _time_text(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
