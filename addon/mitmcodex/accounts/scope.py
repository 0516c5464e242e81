"""The user's say in who pays: the accounts that a run is held to, and those bound to folders."""

import os
from collections.abc import Sequence
from pathlib import PurePath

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
            if self.only and account.name not in self.only:
                reasons[account.name] = "is not named by --account or codex_accounts"
            elif foreign := sorted(bindings.difference(account.folders)):
                reasons[account.name] = f"is not bound to {foreign[0]}"
            elif account.folders and not bindings:
                reasons[account.name] = f"serves only in {', '.join(account.folders)}"
        return reasons

    def bindings(self, accounts: list[Account]) -> set[str]:
        """The innermost bound folder around each of the conversation's."""
        bound = [folder for account in accounts for folder in account.folders]
        places = (PurePath(os.path.realpath(folder)) for folder in self.folders if "\0" not in folder)
        return {max(filter(place.is_relative_to, bound), key=len, default="") for place in places} - {""}
