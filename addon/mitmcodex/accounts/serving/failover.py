"""Try the pool's accounts for one request, until one serves or the request itself is at fault.

`_candidates` gives the order, in which all included quota comes before anything that costs money. A try may take a
refresh, retries, and a second request without foreign reasoning. A limit cools its account down at once. A fault or an
unknown refusal does so only after another account has served the same request, which shows that the account was the
cause.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable
from functools import partial

import attrs

from mitmcodex.accounts import choosing, status
from mitmcodex.accounts.account import Account, Pin
from mitmcodex.accounts.choosing import Availability
from mitmcodex.accounts.quota import refusals
from mitmcodex.accounts.quota.refusals import Kind
from mitmcodex.accounts.quota.tracker import CHECK_TIMEOUT, RECHECK_INTERVAL, Check, QuotaTracker
from mitmcodex.accounts.refresh import DeadLogin, RefreshFailed, RefreshRefused
from mitmcodex.accounts.retry import with_retries
from mitmcodex.accounts.serving import failures, holdings, pooled_view
from mitmcodex.accounts.serving.conversation import Conversation
from mitmcodex.accounts.serving.origins import Origins, without_reasoning
from mitmcodex.accounts.serving.payers import Payers
from mitmcodex.conversation.turn import Attempt, Turn
from mitmcodex.pipeline.answer import Answer, Download
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.text import one_line

MAX_BREAKS = 3
"""Broken connections in a row, after which Codex's own retries go to another account."""
_FIRST_CHECK_WAIT = 2.0
_RECHECK_WAIT = 5.0
_KEY_REFUSED = "the key was refused"


@attrs.define
class Failover[T: (Answer, Download)]:
    quota: QuotaTracker
    origins: Origins
    payers: Payers
    breaks: Counter[str]
    accounts: Callable[[], list[Account]]
    """Gives the accounts that may serve this request, as they stand now."""
    conversation: Conversation
    turn: Turn
    send: Send[T]
    note: str = ""
    """Why other accounts are left out, for the message when none serves."""
    _checks: dict[str, Check] = attrs.field(factory=dict)
    _awaited: dict[Check, float] = attrs.field(factory=dict)
    _tried: set[str] = attrs.field(factory=set)
    _refusals: dict[str, tuple[Kind, Failure]] = attrs.field(factory=dict)

    async def run(self) -> T:
        async with contextlib.aclosing(self._candidates()) as candidates:
            async for account in candidates:
                self._tried.add(account.name)
                try:
                    return await self._serve(account)
                except (DeadLogin, RefreshFailed) as error:
                    self.turn.note_attempt(Attempt(account.name, 0, 0.0, "refresh_failed", str(error)))
                    if isinstance(error, RefreshFailed):
                        kind = Kind.UNKNOWN if isinstance(error, RefreshRefused) else Kind.FAULT
                        self._refusals[account.name] = kind, failures.unrefreshed(account.name, error)
                    elif self.turn.sent.route.is_turn:
                        self.quota.store.mark_dead(account.login, str(error))
                except Failure as failure:
                    if (kind := refusals.classify(failure)) is Kind.REQUEST:
                        if home := self._stands_in_for(account, failure):
                            self.accounts, self.note = partial(list, [home]), failures.held_by([home.name])
                            break
                        raise
                    self._note_refusal(account, kind, failure)
                self.quota.store.catch_up()
        if self.turn.sent.route.is_turn and not self._may_pay():  # if it is a limit in new words, the next turn knows
            self.quota.check(a for a in self.accounts() if a.name in self._refusals and a.name not in self._checks)
        raise self._giving_up()

    @property
    def _model(self) -> str:
        return self.conversation.model

    async def _candidates(self) -> AsyncGenerator[Account]:
        accounts = self.accounts()
        self._checks = self.quota.check(self.quota.due(accounts, time.time()))
        if self.conversation.pin() is None:  # it stays where it starts
            await self._await_checks(accounts, _FIRST_CHECK_WAIT)
        while account := await self._choose(pays=False):
            yield account
        await self._recheck()  # limits often reset early
        while account := await self._choose(pays=False) or await self._choose(pays=False, forgives=True):
            yield account
        for account in self._probes(choosing.LIMITED):
            if choosing.is_free(account, time.time(), self._model):
                yield account
        while self._may_pay() and (
            account := await self._choose(pays=True) or await self._choose(pays=True, forgives=True)
        ):
            yield account
        for account in self._probes(choosing.LIMITED + choosing.REFUSED):
            if self._may_pay() or choosing.is_free(account, time.time(), self._model):
                yield account

    async def _choose(self, pays: bool, forgives: bool = False) -> Account | None:
        """Pick the best untried account: one that costs money only if `pays`, one in doubt only if `forgives`.

        The conversation's own account is picked despite a doubt, since a move would lose the prompt cache.
        """
        pin, now = self.conversation.pin(), time.time()
        pinned = pin.account if pin else None
        trusted = pinned if pinned and self.breaks[pinned] < MAX_BREAKS else None
        accounts = [a.undoubted() if forgives or a.name == trusted else a for a in self.accounts()]

        def best(among: Iterable[Account], may_cost: bool) -> Account | None:
            found = choosing.choose(among, now, self._model, pinned, self._tried)
            return found if found and (may_cost or not choosing.costs_money(found, now, self._model)) else None

        if (account := best(accounts, may_cost=pays)) is None:
            return None
        measured = (a for a in accounts if not _may_bill_unseen(a, now))
        stand_in = best(measured, may_cost=False) if _may_bill_unseen(account, now) else None
        patience = _patience(account, now, stand_in is not None and account.name != pinned)
        if await self._await_checks([account], patience):
            return await self._choose(pays, forgives)
        return stand_in or account

    def _may_pay(self) -> bool:
        """Whether paid use may start. It may not after a refusal that was not understood."""
        return all(kind is not Kind.UNKNOWN for kind, _ in self._refusals.values())

    async def _await_checks(self, accounts: Iterable[Account], seconds: float) -> bool:
        """Wait for these accounts' running checks, unless this turn has waited as long before. Say if it waited."""
        checks = (self.quota.running_check(account.name) for account in accounts)
        if running := {check for check in checks if check and self._awaited.get(check, 0) < seconds}:
            await asyncio.wait(running, timeout=seconds)
            self._awaited |= dict.fromkeys(running, seconds)
            self.quota.store.catch_up()  # a check may have refreshed a token
        return bool(running)

    async def _recheck(self) -> None:
        """Ask the usage route whether full accounts have room again. A lone paying one is skipped: its answer tells."""
        now, accounts = time.time(), [account.undoubted() for account in self.accounts()]
        states = [*choosing.LIMITED, Availability.NOT_ALLOWED] + [Availability.PAYING] * (len(accounts) > 1)
        full = [
            a for a in accounts if a.name not in self._tried and choosing.availability_of(a, now, self._model) in states
        ]
        self._checks |= self.quota.check(account for account in full if account.name not in self._checks)
        if self._checks:
            await asyncio.wait(self._checks.values(), timeout=_RECHECK_WAIT)
            self.quota.store.catch_up()

    def _probes(self, states: tuple[Availability, ...]) -> list[Account]:
        """Return the untried accounts in these states to which the request may be sent to see if they are back.

        That is needed where the usage route tells nothing, or allows a window that reads 100%.
        """
        now = time.time()
        answered = {name for name, check in self._checks.items() if check.done() and check.result() is None}
        return [
            account
            for account in map(Account.undoubted, self.accounts())
            if account.name not in self._tried
            and (state := choosing.availability_of(account, now, self._model)) in states
            and not (state in choosing.LIMITED and account.name in answered and self._is_ruled_out(account))
            and choosing.may_probe(account, now, self._model)
        ]

    def _is_ruled_out(self, account: Account) -> bool:
        limits = account.state.governing(self._model).values()
        return any(limit.reached or limit.cooling(time.time()) for limit in limits)

    def _stands_in_for(self, account: Account, failure: Failure) -> Account | None:
        """Return the conversation's own account if that is out, and `account` refused a file that it may hold."""
        pin = self.conversation.pin()
        if not (pin and refusals.misses_stored_thing(failure) and holdings.named_in(self.turn.sent)):
            return None
        home = next((a for a in self.accounts() if a.name == pin.account != account.name), None)
        is_out = home and choosing.availability_of(home, time.time(), self._model) not in choosing.USABLE
        return home if is_out or pin.account in self._refusals else None

    def _note_refusal(self, account: Account, kind: Kind, failure: Failure) -> None:
        is_turn = self.turn.sent.route.is_turn  # a sibling's 401 may only mean a missing scope
        if account.is_api_key and is_turn and refusals.rules_out_key(failure):
            self.quota.store.mark_dead(account.login, _KEY_REFUSED)
            self.quota.tokens.report_dead(account, _KEY_REFUSED)
            return
        self._refusals[account.name] = kind, failure.with_traceback(None)
        self.quota.note_figures(account.name, self._model, failure.headers)
        if kind in (Kind.LIMIT, Kind.PLAN, Kind.MODEL):
            self._cool_down(account.name, failure)

    def _cool_down(self, name: str, failure: Failure) -> None:
        is_live_turn = self.turn.sent.route.is_turn and not self.turn.resent
        self.quota.cool_down(name, self._model, failure, is_live_turn)

    def _giving_up(self) -> Failure:
        by_kind = {kind: {n: f for n, (k, f) in self._refusals.items() if k is kind} for kind in Kind}
        if unexplained := by_kind[Kind.FAULT] or by_kind[Kind.UNKNOWN]:  # Codex retries a fault
            return failures.in_the_backends_words(unexplained, self.turn.sent.route.is_turn)
        if by_kind[Kind.SEALS]:
            return failures.unreadable(list(by_kind[Kind.SEALS]), self.accounts(), time.time(), self._model)
        return failures.exhausted(self.accounts(), time.time(), self._model, self.note)

    async def _serve(self, account: Account) -> T:
        if (route := self.turn.sent.route).is_turn:
            self.conversation.begin_on(account.name)
        asked_at = time.time()
        pin = self.conversation.pin() or Pin(account.name, asked_at)
        result, refused = await self.quota.tokens.authorized(account, route.name, partial(self._send, pin=pin))
        self._served(account, pin, refused, result, asked_at)
        return result

    async def _send(self, credentials: Credentials, pin: Pin) -> tuple[T, frozenset[str]]:
        """Send the request, and again without foreign reasoning if that is refused. Return what was left out too."""
        name = credentials.account or ""
        refused = pin.refused.get(name, frozenset())
        try:
            return await self._send_without(refused, credentials, pin), refused
        except Failure as failure:
            if refusals.classify(failure) is not Kind.SEALS:
                raise
            if not (suspects := self.origins.suspects(without_reasoning(self.turn.sent, refused), name, pin)):
                raise
        return await self._send_without(refused | suspects, credentials, pin), refused | suspects

    async def _send_without(self, refused: frozenset[str], credentials: Credentials, pin: Pin) -> T:
        request, notes = without_reasoning(self.turn.sent, refused), []
        if left_out := len(self.turn.sent.items) - len(request.items):
            notes.append(f"left out {left_out} reasoning items that this account cannot read")
        if credentials.is_api_key and request.is_guardian and (model := self.conversation.main_model):
            request = request.with_fields(model=model)
            notes.append(f"asked {one_line(model)}, since the API has no review model")
        request = self.origins.without_foreign_turn_state(request, credentials.account or "", pin)
        return await with_retries(self.turn, request, credentials, self.send, "; ".join(notes))

    def _served(self, account: Account, pin: Pin, refused: frozenset[str], result: T, asked_at: float) -> None:
        name, model, is_turn = account.name, self._model, self.turn.sent.route.is_turn
        was_probe = choosing.availability_of(account, asked_at, model) in choosing.LIMITED
        self.quota.note_success(name, model, result.headers, asked_at, was_probe)
        if isinstance(result, Answer):
            self.quota.follow(account, result)
        for other, (kind, failure) in self._refusals.items():
            if kind in (Kind.FAULT, Kind.UNKNOWN):
                self._cool_down(other, failure)
        after = self.quota.store.get(name) or account
        is_paid = all(choosing.costs_money(seen, asked_at, model) for seen in (account, after))
        self.payers.note_overdraft(account, after, model)
        if is_turn:  # a search or an image does not move the conversation
            if state := result.headers.get(TURN_STATE):
                self.origins.note(state, name)
            self.payers.note_turn(account, after, is_paid or after.always_pays)
            if self.conversation.settle_on(name, pin, refused, partial(self.origins.makers, self.turn.sent)):
                self.payers.note_move(self.turn.sent.thread, pin.account, name, self._why_not(pin.account))
        self.payers.note_payer(name, model, is_paid, self.accounts)
        if isinstance(result, Answer):
            pooled_view.show_in_answer(result, partial(self._spare_beside, name))

    def _spare_beside(self, name: str) -> float:
        return choosing.spare((a for a in self.accounts() if a.name != name), time.time(), self._model)

    def _why_not(self, name: str) -> str:
        account = next((account for account in self.accounts() if account.name == name), None)
        if account is None:
            return "may no longer serve it"
        if name in self._refusals and self._refusals[name][0] is Kind.SEALS:
            return "cannot read its encrypted content"
        return status.describe(account, time.time(), self._model)


def _has_old_figures(account: Account, now: float) -> bool:
    return bool(account.state.unmeasured_at) or now - account.state.checked_at > RECHECK_INTERVAL


def _may_bill_unseen(account: Account, now: float) -> bool:
    """Whether the account's figures are so old that it may be spending credits by now."""
    is_old = _has_old_figures(account, now)
    return is_old and not account.always_pays and (account.state.shows_credits or not account.state.checked_at)


def _patience(account: Account, now: float, is_replaceable: bool) -> float:
    """Return the seconds that a turn waits for the account's running check."""
    if is_replaceable:
        return _FIRST_CHECK_WAIT
    if _has_old_figures(account, now) and (account.ceiling < 100 or not account.state.lacks_credits):
        return CHECK_TIMEOUT
    return _RECHECK_WAIT if account.login.is_managed else 0
