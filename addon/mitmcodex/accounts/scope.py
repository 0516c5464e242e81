"""Apply the user's rules on who pays: `--account`, and the accounts that are bound to folders."""

import contextlib
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import attrs

from mitmcodex.accounts.account import Account


@attrs.frozen
class Move:
    """A bound folder that seems to be somewhere else now."""

    account: Account
    old: str
    new: str


@attrs.frozen
class Scope:
    only: Sequence[str] = ()
    folders: frozenset[str] = frozenset()
    """Every folder that the conversation has worked in. All count, since its history keeps what it read there."""

    def admitted(self, accounts: list[Account]) -> list[Account]:
        excluded = self.excluded(accounts)
        return [account for account in accounts if account.name not in excluded]

    def excluded(self, accounts: list[Account]) -> dict[str, str]:
        """Return the reason, by name, for each account that may not serve."""
        if move := self.move(accounts):
            return {account.name: f"may not serve, since {move.old} seems to have moved here" for account in accounts}
        bindings, reasons = self.bindings(accounts), {}
        for account in accounts:
            own = {_identity(Path(folder)) for folder in account.folders}
            if self.only and account.name not in self.only:
                reasons[account.name] = "is not named by --account or codex_accounts"
            elif foreign := sorted(folder for key, folder in bindings.items() if key not in own):
                reasons[account.name] = f"is not bound to {foreign[0]}"
            elif account.folders and not bindings:
                reasons[account.name] = f"serves only in {', '.join(account.folders)}"
        return reasons

    def bindings(self, accounts: list[Account]) -> dict[Hashable, str]:
        """Find the innermost bound folder around each of the conversation's folders, or else around its repository."""
        bound = _bound(accounts)
        places = self._places() if bound else ()
        found = (next(filter(bound.__contains__, map(_identity, _around(place))), None) for place in places)
        return {key: bound[key] for key in found if key}

    def move(self, accounts: list[Account]) -> Move | None:
        """Find an unbound folder around the conversation's that has a bound one's id, or the name of a missing one.

        A rename keeps the id, and a move to another disk keeps the name. Neither is proof, since a new folder can get
        the id of a deleted one. So the binding does not follow by itself: the user says what is so.
        """
        for account in accounts:
            for old in account.folders:
                old_id, id_now = account.folder_ids.get(old), _id(Path(old))
                if id_now and old_id in (None, id_now):
                    continue
                for folder in (folder for place in self._places() for folder in _around(place)):
                    is_namesake = not id_now and folder.name == Path(old).name
                    if (found := _id(folder)) and (found == old_id or is_namesake) and found not in _bound(accounts):
                        return Move(account, old, str(folder))
        return None

    def _places(self) -> list[Path]:
        return [Path(folder) for folder in self.folders if "\0" not in folder]


def ids_of(folders: Iterable[str]) -> dict[str, str]:
    """The file system's id for each of these folders that exists."""
    return {folder: found for folder in folders if (found := _id(Path(folder)))}


def _bound(accounts: list[Account]) -> dict[Hashable, str]:
    return {_identity(Path(folder)): folder for account in accounts for folder in account.folders}


def _identity(folder: Path) -> Hashable:
    return _id(folder) or folder


def _id(folder: Path) -> str | None:
    """Return the folder's device and inode, which no link, mount or change of case alters. None if it is missing."""
    with contextlib.suppress(OSError):
        found = folder.stat()
        return f"{found.st_dev}:{found.st_ino}" if found.st_ino else str(folder)
    return None


def _around(place: Path) -> Iterator[Path]:
    """Yield the folder and its parents, innermost first, and for a linked git worktree those of its repository too."""
    if not place.is_absolute():  # it is another system's path, and not one below the proxy's own folder
        return
    folders = _upwards(place)
    yield from folders
    for folder in folders:
        with contextlib.suppress(OSError, ValueError):
            if (link := folder / ".git").is_file():
                yield from _upwards(folder / os.fsdecode(link.read_bytes()).removeprefix("gitdir:").strip())


def _upwards(place: Path) -> list[Path]:
    real = Path(os.path.realpath(place))
    return [real, *real.parents]
