"""Sort strands into families: threads that come from one another, in all of their files.

Repeats, forks' copies and cache misses never reach beyond a family, so each is tallied by itself.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mitmcodex.captures.threads import TITLE
from mitmcodex.catalog.listing import Listed
from mitmcodex.catalog.notes import Notes, Strand


class Member(NamedTuple):
    file: Listed
    notes: Notes
    strand: Strand
    parent: str
    """The strand's, or for a title request that names none, the thread that it is for."""

    @property
    def key(self) -> str:
        return self.strand.thread or self.file.threadless_id


type Family = list[Member]
"""In the order that the ledger needs."""


def families_of(files: Iterable[tuple[Listed, Notes]]) -> list[Family]:
    ordered = sorted(files, key=lambda each: each[1].order)
    members = [Member(file, notes, strand, strand.parent) for file, notes in ordered for strand in notes.strands]
    members = _with_titles_placed(members)
    joined: dict[str, str] = {}

    def root(key: str) -> str:
        while key in joined:
            key = joined[key]
        return key

    for member in members:
        if member.parent and (own := root(member.key)) != (parents := root(member.parent)):
            joined[own] = parents
    families: dict[str, Family] = {}
    for member in members:
        families.setdefault(root(member.key), []).append(member)
    return list(families.values())


def _with_titles_placed(members: list[Member]) -> list[Member]:
    """Tie each title request with no parent to the thread that began nearest to it with the prompt that it quotes."""
    asking = {each.strand.name: list[Member]() for each in members if each.strand.kind == TITLE and not each.parent}
    if not asking:
        return members
    for member in members:
        if member.strand.name in asking and member.strand.name and member.strand.kind != TITLE:
            asking[member.strand.name].append(member)

    def placed(title: Member) -> Member:
        def distance(other: Member) -> tuple[bool, float]:
            return other.file is not title.file, abs(other.strand.first_at - title.strand.first_at)

        nearest = min(asking[title.strand.name], key=distance, default=None)
        return title._replace(parent=nearest.strand.thread) if nearest else title

    return [placed(each) if each.strand.kind == TITLE and not each.parent else each for each in members]
