"""One request's way through the pool: choose an account, try it, and move on if it cannot serve.

`run` loops over the accounts that it has not tried. Before it uses one whose figures are old and matter, it waits for
a usage check, once for each check. A try may take a refresh and a second request without foreign reasoning. A refusal
that is about the account is recorded, and the loop goes on; any other goes to the client. With no account left, it
checks the limited ones again, then probes those where that is free, and then gives up with what it learned.
"""

import asyncio
import time
from typing import NoReturn

import attrs

from mitmcodex.accounts import choosing, refusals, status
from mitmcodex.accounts.account import Account, Cooldown, Pin
from mitmcodex.accounts.login import Login, digest
from mitmcodex.accounts.origins import Origins, without_reasoning
from mitmcodex.accounts.quota_tracker import RECHECK_INTERVAL, QuotaTracker
from mitmcodex.accounts.refresh import DeadLogin, RefreshFailed
from mitmcodex.accounts.retry import with_retries
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.accounts.tokens import Tokens
from mitmcodex.conversation.turn import Attempt, Turn
from mitmcodex.pipeline.interfaces import Send
from mitmcodex.protocol import errors
from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.headers import TURN_STATE
from mitmcodex.protocol.quota import Quota
from mitmcodex.protocol.text import one_line

_FIRST_CHECK_WAIT = 2.0
_RECHECK_WAIT = 5.0
_PIN_TOUCH_INTERVAL = 60.0


class _CannotServe(Exception):
    """This account is out, and another may do."""


@attrs.define
class Failover[T: (Answer, Download)]:
    store: StoreCache
    tokens: Tokens
    quota: QuotaTracker
    origins: Origins
    turn: Turn
    send: Send[T]
    _tried: set[str] = attrs.field(factory=set)
    _checks: dict[str, asyncio.Task[bool]] = attrs.field(factory=dict)
    _awaited: set[asyncio.Task[bool]] = attrs.field(factory=set)
    _probes: list[Account] | None = None
    _unrefreshed: dict[str, str] = attrs.field(factory=dict)
    _unsealed: list[str] = attrs.field(factory=list)
    _unauthorized: str = ""
    _pin_key: str | None = None

    async def run(self, accounts: list[Account]) -> T:
        self._checks = self.quota.check(self.quota.due(accounts, time.time()))
        pin = self._pin()
        if pin is None and await self._await_checks(accounts, _FIRST_CHECK_WAIT):  # it stays where it starts
            accounts, pin = self.store.accounts(), self._pin()
        while True:
            account = self._choose(accounts, pin) or await self._last_resort(pin)
            if account.could_overspend and await self._await_checks([account], _RECHECK_WAIT):
                accounts = self.store.accounts()
                continue
            self._tried.add(account.name)
            if pin is None:
                pin = self._set_pin(Pin(account.name, time.time()))
            try:
                return await self._serve(account, pin)
            except _CannotServe:
                accounts = self.store.accounts()

    @property
    def _model(self) -> str:
        return model_of(self.turn)

    def _choose(self, accounts: list[Account], pin: Pin | None) -> Account | None:
        return choosing.choose(accounts, time.time(), self._model, pin.account if pin else None, self._tried)

    async def _await_checks(self, accounts: list[Account], seconds: float) -> bool:
        """Wait, once, for the checks of these accounts that any turn has under way. Say whether there were any."""
        running = {check for a in accounts if (check := self.quota.running_check(a.name))} - self._awaited
        if running:
            await asyncio.wait(running, timeout=seconds)
            self._awaited |= running
        return bool(running)

    async def _last_resort(self, pin: Pin | None) -> Account:
        """Limits often reset early, so look again, once, before calling the pool empty."""
        if self._probes is None:
            await self._recheck()
            if account := self._choose(self.store.accounts(), pin):
                return account
        probe = next((account for account in self._probes or [] if account.name not in self._tried), None)
        return probe or self._give_up()

    async def _recheck(self) -> None:
        now = time.time()
        untried = [account for account in self.store.accounts() if account.name not in self._tried]
        limited = [account for account in untried if choosing.availability_of(account, now) in choosing.LIMITED]
        self._checks |= self.quota.check(account for account in limited if account.name not in self._checks)
        if self._checks:
            await asyncio.wait(self._checks.values(), timeout=_RECHECK_WAIT)
        # Where the usage endpoint tells nothing, the request itself is the check.
        answered = {name for name, task in self._checks.items() if task.done() and task.result()}
        self._probes = [
            account
            for account in self.store.accounts()
            if not (account.name in answered and choosing.availability_of(account, now) in choosing.LIMITED)
            and choosing.is_free_to_probe(account, now, self._model)
        ]

    def _give_up(self) -> NoReturn:
        accounts, now = self.store.accounts(), time.time()
        if self._unauthorized:
            raise errors.failure(403, "route_refused", f"no account may use this route ({self._unauthorized}).")
        if not self._unsealed or self._unrefreshed:
            raise status.exhausted(accounts, now, self._model, self._unrefreshed)
        others = [f"{a.name} {status.describe(a, now, self._model)}" for a in accounts if a.name not in self._unsealed]
        raise errors.stop(
            f"this thread holds encrypted content, such as a compaction or a subagent's task, that "
            f"{' and '.join(self._unsealed)} cannot read. Wait for the account that made it"
            f"{' (' + '; '.join(others) + ')' if others else ''}, or start a new thread."
        )

    async def _serve(self, account: Account, pin: Pin) -> T:
        tokens, route = self.tokens, self.turn.sent.route.name
        try:
            login = await tokens.current(account)
            try:
                return await self._send(account, login, pin)
            except Failure as failure:
                if failure.status != 401 or account.is_api_key or tokens.is_futile(account, route):
                    raise
            try:
                return await self._send(account, await tokens.after(account, login), pin)
            except Failure as failure:
                if failure.status == 401:
                    tokens.note_futile(account, route)
                raise
        except (DeadLogin, RefreshFailed) as error:
            if isinstance(error, RefreshFailed):
                self._unrefreshed[account.name] = str(error)
            self.turn.note_attempt(Attempt(account.name, 0, 0.0, "refresh_failed", str(error)))
        except Failure as failure:
            if not self._is_about(account, failure):
                raise
        raise _CannotServe

    def _is_about(self, account: Account, failure: Failure) -> bool:
        """Record what a refusal says of the account. One that is about the request goes to the client."""
        if failure.status == 401 and not self.turn.sent.route.is_turn:  # it may only lack a scope
            self._unauthorized = f"{account.name}: {one_line(failure.message)}"
        elif failure.status == 401 and account.is_api_key:
            self.store.mark_dead(account.login, "the key was refused")
        elif failure.status == 401:
            reason = f"a new token was refused; try `{account.mending}`"
            self.quota.cool_down(account.name, Cooldown(time.time() + RECHECK_INTERVAL, reason, is_limit=False))
        elif refusals.is_about_seals(failure):
            self._unsealed.append(account.name)
        else:
            return self.quota.note_refusal(account.name, self._model, failure, self.turn.sent.route.is_turn)
        return True

    async def _send(self, account: Account, login: Login, pin: Pin) -> T:
        refused = pin.refused.get(account.name, frozenset())
        try:
            result = await self._send_without(refused, account, login, pin)
        except Failure as failure:
            if not refusals.is_about_seals(failure):
                raise
            suspects = self.origins.suspects(without_reasoning(self.turn.sent, refused), account.name)
            if not suspects:
                raise
            refused |= suspects
            result = await self._send_without(refused, account, login, pin)
        self._served(account, pin, refused, result)
        return result

    async def _send_without(self, refused: frozenset[str], account: Account, login: Login, pin: Pin) -> T:
        request = without_reasoning(self.turn.sent, refused)
        left_out = len(self.turn.sent.items) - len(request.items)
        note = f"left out {left_out} reasoning items that this account cannot read" if left_out else ""
        request = self.origins.without_foreign_turn_state(request, account.name, pin)
        return await with_retries(self.turn, request, login.credentials(account.name), self.send, note)

    def _served(self, account: Account, pin: Pin, refused: frozenset[str], result: T) -> None:
        if self._probes and account in self._probes:
            self.quota.note_success(account.name, self._model)
        self.quota.note_quota(account.name, Quota.from_headers(result.headers))
        if not isinstance(result, Answer):
            return  # a search or an image does not move the conversation
        self.quota.note_events(account.name, result.opening)
        if state := result.headers.get(TURN_STATE):
            self.origins.note(state, account.name)
        now = time.time()
        is_same = account.name == pin.account and refused == pin.refused.get(account.name, frozenset())
        if is_same and now - pin.used_at < _PIN_TOUCH_INTERVAL:
            return
        latest = self._pin() or pin  # a subagent may have changed it, or a refusal its key
        home = account.name if latest.account == pin.account else latest.account  # a late answer undoes no move
        refused |= latest.refused.get(account.name, frozenset())
        learned = {**latest.refused, account.name: refused} if refused else latest.refused
        self._set_pin(Pin(home, now, latest.moved or home != latest.account, learned))

    def _pin(self) -> Pin | None:
        """A model that the conversation's account lacks gets a pin of its own, and the others stay at home."""
        session, now = session_of(self.turn), time.time()
        self._pin_key, pin = session, self.store.pin(session, now)
        if not (session and pin):
            return pin
        own = self.store.pin(key := f"{session} {digest(self._model)}", now)
        if own or ((home := self.store.get(pin.account)) and self._model in home.state.model_cooldowns):
            self._pin_key = key
        return own or pin

    def _set_pin(self, pin: Pin) -> Pin:
        if self._pin_key:
            self.store.set_pin(self._pin_key, pin)
        return pin


def session_of(turn: Turn) -> str | None:
    """The key of the turn's pin. A sibling call that names no session follows the latest conversation."""
    session = turn.sent.session or turn.socket
    if session:
        return digest(session)
    return "unnamed" if turn.sent.route.is_turn else None


def model_of(turn: Turn) -> str:
    """What a cooldown for one model, or one sibling route, is filed under."""
    route = turn.sent.route
    return turn.sent.model if route.is_turn and turn.sent.model else route.name
