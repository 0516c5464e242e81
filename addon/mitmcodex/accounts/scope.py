"""The user's say in who pays: the accounts that a run is held to, and those bound to folders."""

import contextlib
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import attrs

from mitmcodex.accounts.account import Account


@attrs.frozen
class Scope:
    only: Sequence[str] = ()
    folders: frozenset[str] = frozenset()
    """Where the conversation has worked. Its history keeps what it read there, so every bound one counts."""

    def admitted(self, accounts: list[Account]) -> list[Account]:
        excluded = self.excluded(accounts)
        return [account for account in accounts if account.name not in excluded]

    def excluded(self, accounts: list[Account]) -> dict[str, str]:
        """Why each account that may not serve may not."""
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
        """The innermost bound folder around each of the conversation's, or else around its repository."""
        bound = {_identity(Path(folder)): folder for account in accounts for folder in account.folders}
        places = (Path(folder) for folder in self.folders if bound and "\0" not in folder)
        found = (next(filter(bound.__contains__, map(_identity, _around(place))), None) for place in places)
        return {key: bound[key] for key in found if key}


def _identity(folder: Path) -> Hashable:
    """The same under each of its names: through a link that was made later, a mount, or in another case."""
    with contextlib.suppress(OSError):
        if (found := folder.stat()).st_ino:
            return found.st_dev, found.st_ino
    return folder


def _around(place: Path) -> Iterator[Path]:
    """Innermost first. A linked worktree holds its repository's code, wherever it is checked out."""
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
