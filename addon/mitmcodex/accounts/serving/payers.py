"""Tell the user who pays: each change as it happens, and the sums at the end."""

import time
from collections.abc import Callable

import attrs

from mitmcodex.accounts import choosing, status
from mitmcodex.accounts.account import Account
from mitmcodex.accounts.choosing import Availability
from mitmcodex.conversation.reply import Usage
from mitmcodex.protocol.text import counted, one_line


@attrs.define
class _Total:
    before: dict[str, float]
    turns: int = 0
    paid_turns: int = 0
    input: int = 0
    cached: int = 0
    output: int = 0


def _is_ready(account: Account, now: float, model: str) -> bool:
    return choosing.availability_of(account, now, model) is Availability.READY


def _would_bill(account: Account, now: float, model: str) -> bool:
    return account.always_pays or (account.used(now, model) >= 100 and not account.state.lacks_credits)


@attrs.define
class Payers:
    say: Callable[[str], None]
    notify: Callable[[str], None]
    """Gets the lines that the user must not miss. `say` gets routine ones."""
    _uses_pool: bool | None = None
    _paying: dict[tuple[str, str], Callable[[], list[Account]]] = attrs.field(factory=dict)
    """For each account and model in paid use, the accounts that could take over."""
    _totals: dict[str, _Total] = attrs.field(factory=dict)

    def note_pool(self, has_accounts: bool) -> None:
        if self._uses_pool not in (None, has_accounts):
            self.notify("The pool pays from now on." if has_accounts else "The pool is empty: Codex's own login pays.")
        self._uses_pool = has_accounts

    def note_move(self, thread: str, old: str, new: str, why: str) -> None:
        self.say(one_line(f"Thread {one_line(thread, 40) or '-'} moves from {old} to {new}: {old} {why}.", 600))

    def note_payer(self, name: str, model: str, is_paid: bool, peers: Callable[[], list[Account]]) -> None:
        """Tell the user when paid use starts on an account, and when included quota takes over again."""
        now = time.time()
        if is_paid:
            if not any(payer == name for payer, _ in self._paying):
                why = status.summary([account for account in peers() if account.name != name], now, model)
                self.notify(one_line(f"Paid use starts on {name}: no included quota can serve. {why}", 600))
            self._paying[name, model] = peers
            return
        for (payer, paid_model), others in list(self._paying.items()):
            is_for_it = paid_model == model  # this very turn may have filled the account
            if any(a.name == name and (is_for_it or _is_ready(a, now, paid_model)) for a in others()):
                del self._paying[payer, paid_model]
                if not any(other == payer for other, _ in self._paying):
                    self.say(f"Paid use stops on {payer}: {name} serves from included quota.")

    def note_overdraft(self, before: Account, after: Account, model: str) -> None:
        """Tell the user if only the answer showed that a request may have been billed."""
        now = time.time()
        if _would_bill(after, now, model) and not _would_bill(before, now, model):
            why = "has no included quota" if after.always_pays else "is at its limit"
            then = "Included quota goes first from here on" if after.allow_paid else "It gets no further request"
            self.notify(f"Paid use is possible on {after.name}: it {why}, and may have just used credits. {then}.")

    def note_turn(self, before: Account, after: Account, is_paid: bool) -> None:
        """Count a turn. At an account's first, keep its percentages from before, or from after if those are old."""
        if before.name not in self._totals:
            now = time.time()
            known = status.percentages(before, now) if now - before.state.checked_at < 300 else {}
            self._totals[before.name] = _Total(status.percentages(after, now) | known)
        self._totals[before.name].turns += 1
        self._totals[before.name].paid_turns += is_paid

    def note_tokens(self, name: str, usage: Usage) -> None:
        if total := self._totals.get(name):
            total.input += usage.input
            total.cached += usage.cached
            total.output += usage.output

    def totals(self, find: Callable[[str], Account | None]) -> list[str]:
        lines = []
        for name, total in self._totals.items():
            after = status.percentages(account, time.time()) if (account := find(name)) else {}
            changes = ((label, total.before.get(label, used), used) for label, used in after.items())
            # A model's own limit has a space in its name, and is shown only if it moved.
            quota = [f"{label} {old:g}% to {new:g}%" for label, old, new in changes if old != new or " " not in label]
            turns = counted(total.turns, "turn") + (f" ({total.paid_turns} paid)" if total.paid_turns else "")
            tokens = f"{total.input:,} tokens in ({total.cached:,} cached), {total.output:,} out"
            lines.append(f"Account {name}: {turns}, {tokens}{'; quota ' if quota else ''}{', '.join(quota)}.")
        return lines
