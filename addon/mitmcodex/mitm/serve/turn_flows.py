"""A turn as an HTTP flow, which other addons and the user can see, edit, hold and kill: the pipeline's `Watcher`.

mitmproxy's core does not drive these flows, so each hook is run here, once and in mitmproxy's order, however the turn
ends. After the `request` hook, whatever differs from what was shown is an edit: of the body or the headers, a
ready-made response, or another URL.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import attrs
from cachetools import LRUCache
from mitmproxy import flow as flows
from mitmproxy import http

from mitmcodex.accounts.pool import OwnLogin
from mitmcodex.accounts.store import default_path
from mitmcodex.captures.guard_notes import GuardNotes
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import recorded_response
from mitmcodex.captures.threads import MAIN, TITLE, Thread, ThreadBook, thread_kind
from mitmcodex.conversation.retargeting import retargeted
from mitmcodex.conversation.turn import Turn
from mitmcodex.display.form import Form, gathered
from mitmcodex.display.news import NOTHING_SENT, News
from mitmcodex.mitm.flows import forwardable, record_turn, take_credentials
from mitmcodex.mitm.internals import builtin, hooks
from mitmcodex.mitm.internals.flow_format import forget_backup
from mitmcodex.mitm.internals.messages import make_request, make_response
from mitmcodex.mitm.serve import offload, sibling_bodies
from mitmcodex.mitm.serve.draining import InFlight
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.turn_numbers import TurnNumbers
from mitmcodex.pipeline.answer import Canned
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.interfaces import Detour
from mitmcodex.protocol import errors, sse
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.headers import Headers
from mitmcodex.protocol.items import Items
from mitmcodex.protocol.request import Request

_REMEMBERED_THREADS = 4096
_WRITERS = hooks.SAVING | hooks.REPORTING
WHILE_RUNNING = b"\n"
"""mitmweb draws a request again only when its bytes change, and our view of it tells how the turn ended."""

type Keep = Callable[[Turn, http.HTTPFlow, TurnMetadata], Future[None] | None]
"""Gets each turn once, for the recordings, and returns the write if that is still under way."""


async def written(write: Future[None] | None) -> None:
    """Wait for a write, which goes on even if the waiting is cancelled."""
    if write:
        await asyncio.shield(asyncio.wrap_future(write))


@attrs.define(eq=False)
class TurnRegister:
    """Numbers the turns of each thread, and knows which are running."""

    on_end: Callable[[Turn], None]
    keep: Keep
    log: Callable[[http.HTTPFlow, TurnMetadata, News], None]
    """Prints the line of a turn whose flow has no whole record."""
    notes: GuardNotes = attrs.field(factory=GuardNotes)
    running: set["TurnFlow"] = attrs.field(factory=set)
    in_flight: InFlight = attrs.field(factory=InFlight)
    watch: Callable[[Turn], None] | None = None
    """Gets each turn that has ended, for `mitmcodex status`."""
    threads: ThreadBook = attrs.field(factory=ThreadBook)
    numbers: TurnNumbers = attrs.field(factory=lambda: TurnNumbers(default_path().with_name("turn-numbers.db")))
    accounts: LRUCache[str, str] = attrs.field(factory=lambda: LRUCache(_REMEMBERED_THREADS))
    """The one that served each thread last."""


@attrs.define(eq=False)
class TurnFlow:
    turn: Turn
    own: Credentials
    flow: http.HTTPFlow
    outbound: Outbound
    register: TurnRegister
    scope: CancelScope = attrs.field(factory=CancelScope)
    redirected_to: str | None = None
    """Where an addon sent a POST in its `requestheaders` hook."""
    _counted: int | None = None
    _shown_destination: tuple[object, ...] = ()
    _shown_headers: tuple[tuple[bytes, bytes], ...] = ()
    _is_screened: bool = False
    _reviewed: bool = False
    _edited: bool = False
    _moved_from: str = ""
    _told: Items | None = None
    """The items that `_news` tells of."""
    _news: News = attrs.field(factory=News)
    _padding: bytes = b""
    _is_spread: bool = False
    _is_kept: bool = False
    _masked_body: bytes | None = None
    """What the flow shows of a body that may hold a credential."""

    async def started(self) -> None:
        turn = self.turn
        self.register.running.add(self)
        url = self.outbound.settings.backends.url(turn.request.route, is_api_key=self.own.is_api_key)
        self.flow.request = make_request(turn.request.route.method, url, turn.request.headers)
        self._shown_destination = _destination(self.flow.request)
        self._shown_headers = self.flow.request.headers.fields
        if self.redirected_to:
            self.flow.request.url = self.redirected_to
        self._record_progress()
        hooks.on_kill(self.flow, lambda: self.scope.cancel(errors.stop("this turn was killed in mitmproxy.")))
        if turn.socket:
            await self._tell_progress("requestheaders")

    async def review(self) -> Detour | None:
        turn = self.turn
        self._padding = WHILE_RUNNING if turn.request.route.is_turn and builtin.is_mitmweb() else b""
        await self._show_request(may_pause=True)
        self._gather()
        shown, request = turn.sent, self.flow.request
        if self._masked_body is not None:
            if (body := request.get_content(strict=False) or b"") != self._masked_body:
                self._take_body(sibling_bodies.unmasked(body, shown.body, self.own))
        elif request.raw_content is not shown.body:
            self._take_body((request.get_content(strict=False) or b"").removesuffix(self._padding))
        added_credentials = {}
        if request.headers.fields != self._shown_headers:
            added_credentials = take_credentials(request)
            self._edit(turn.sent.with_headers(forwardable(request)))
        if self._edited and turn.sent.route.is_turn:
            self._follow_edit(shown)
        self._is_screened = True
        if self._edited or not self.register.threads.get(turn.request.thread):
            self._record_progress()
        if answer := self.flow.response:
            self.flow.response = None
            canned = Canned(answer.status_code, forwardable(answer), answer.get_content(strict=False) or b"")
            return Detour(canned, OwnLogin())
        if _destination(request) == self._shown_destination:
            return None
        self._edited = True
        if route := self.outbound.settings.backends.route_to(request.method, request.url):
            turn.rewrite(attrs.evolve(turn.sent, route=route))
            return None
        detour = self.outbound.detour(request.url)
        turn.rewrite(turn.sent.with_headers({**turn.sent.headers, **added_credentials}))
        return detour

    async def answering(self) -> None:
        await self.show_head(200, {**self.turn.reply.headers, **sse.HEADERS})

    async def ended(self) -> None:
        status, response_headers, body = recorded_response(self.turn)
        if status != 200 or (self.flow.response is None and self.turn.outcome != "cancelled"):
            await self.show_head(status, response_headers)
        await self.finish(body)

    async def show_head(self, status: int, response_headers: Headers) -> None:
        if not self._reviewed:
            await self._show_request(may_pause=False)  # nothing will be sent, so there is nothing to hold
        self.flow.response = make_response(status, response_headers)
        self.flow.response.stream = True  # tells other addons that the body is not theirs to change
        await self._tell_progress("responseheaders", may_pause=False)

    async def finish(self, body: bytes) -> None:
        flow, turn = self.flow, self.turn
        try:
            if not self._reviewed:
                await self._show_request(may_pause=False)
            if flow.response:
                flow.response.raw_content, flow.response.timestamp_end = body, time.time()
            known = self._record_ending()
            if turn.outcome == "cancelled":
                flow.error = flow.error or flows.Error("Client disconnected.")
            hook = "error" if flow.error else "response"
            try:
                await hooks.run(hook, flow, may_pause=bool(turn.attempts) and not flow.error, skipping=_WRITERS)
            except asyncio.CancelledError:
                turn.cancel()
                flow.error = flow.error or flows.Error("Client disconnected.")
                raise
            finally:
                known = self._settled(known)
                await hooks.listeners.call_only(hooks.SAVING, hook, flow)
                known = self._settled(known)  # a full disk fails the turn
                write = self._keep(known)
                await self._report(hook, known)
                asyncio.get_running_loop().call_soon(self.register.on_end, turn)  # the client need not wait for it
        finally:
            flow.live = False
            hooks.forget_kill(flow)
            self.register.running.discard(self)
            if self.register.watch:
                asyncio.get_running_loop().call_soon(self.register.watch, turn)
        await written(write)

    def cut_short(self) -> None:
        """End the turn and record what it has, because mitmproxy is exiting."""
        self.turn.cancel()
        self.flow.error = flows.Error("The proxy stopped.")
        if self.flow.response:
            self.flow.response.raw_content = recorded_response(self.turn)[2]
        self._keep(self._record_ending())

    def record(self) -> TurnMetadata:
        known = self._facts()
        is_shown = builtin.shows_comments() or (known.outcome != "running" and builtin.dump_output(self.flow))
        items = self.turn.kept.sent.items if is_shown and known.kind == "turn" else ()  # reading them takes a while
        is_denied = items and known.outcome == "denied"  # the flow's response has the calls that were withheld
        record_turn(self.flow, known, None if is_denied else self._news_of(known, items))
        return known

    def _facts(self) -> TurnMetadata:
        kept = self.turn.kept
        known = TurnMetadata.of(kept, self._number(), edited=self._edited, thread=self._thread(kept))
        if known.frame and sibling_bodies.may_bring_a_credential(kept.request.route):
            known = attrs.evolve(known, frame=sibling_bodies.masked(known.frame, self.own))
        return attrs.evolve(known, moved_from=self._moved_from) if self._moved_from else known

    def _news_of(self, known: TurnMetadata, items: Items) -> News:
        if items is not self._told:
            self._told, self._news = items, News.of(known, items)
        return self._news

    def _record_progress(self) -> None:
        self.record()

    async def _tell_progress(self, hook: str, *, may_pause: bool = True) -> None:
        before_hold = self._spread if hook == "request" else None
        await hooks.run(hook, self.flow, may_pause=may_pause, before_hold=before_hold, on_hold=self.turn.note_hold)

    async def _report(self, hook: str, known: TurnMetadata) -> None:
        await hooks.listeners.call_only(hooks.REPORTING, hook, self.flow)

    def _number(self) -> int:
        if self._counted is None:
            self._counted = self._next_number() if self.turn.request.route.is_turn and not self.turn.prewarm else 0
        return self._counted

    def _next_number(self) -> int:
        """Count the turn in its thread. Playback stores no count, and only a main thread's history is counted."""
        request = self.turn.request
        is_resumable = bool(request.thread) and self.outbound.https is not None
        is_own_history = request.turn_metadata.get("request_kind") and thread_kind(request.turn_metadata) == MAIN
        history = request.items if is_own_history else ()
        return self.register.numbers.next(request.thread or self.turn.socket or "", history, is_stored=is_resumable)

    def _follow_edit(self, shown: Request) -> None:
        sent, request = retargeted(self.turn.sent, shown), self.flow.request
        if sent is not self.turn.sent:
            self.turn.rewrite(sent)
            request.headers = make_request(request.method, request.url, sent.headers).headers
        if self._padding or sent.body != request.raw_content:
            request.content = sent.body + self._padding

    def _note_account(self) -> None:
        turn, accounts = self.turn, self.register.accounts
        if turn.account and turn.reply.id and turn.request.route.is_turn and (thread := turn.request.thread):
            if (before := accounts.get(thread, turn.account)) != turn.account:
                self._moved_from = before
            accounts[thread] = turn.account

    def _thread(self, turn: Turn) -> Thread:
        """Return the turn's thread. Its name is logged, so it comes only from text that the plugins have passed."""
        book = self.register.threads
        if not turn.request.route.is_turn:
            return Thread()
        items = turn.sent.items if self._is_screened else ()
        thread = book.add(book.get(turn.request.thread) or Thread.of(attrs.evolve(turn.request, items=items)))
        if thread.kind == TITLE and turn.outcome == "completed":
            book.take_title(thread, turn.reply.items)
        return thread

    def _record_ending(self) -> TurnMetadata:
        self._gather()
        if self._padding:
            body, sent = (self.flow.request.content or b"").removesuffix(self._padding), self.turn.sent.body
            self.flow.request.content = sent if body == sent else body  # keeping the later copy fragments the heap
            self._padding = b""
        self._note_account()
        forget_backup(self.flow)  # an edit from now on is one that was not sent
        return self.record()

    def _settled(self, known: TurnMetadata) -> TurnMetadata:
        """Fail a turn whose flow was killed or could not be saved, and record the ending that the client now gets."""
        flow, turn = self.flow, self.turn
        if flow.error and isinstance(self.scope.reason, errors.Failure):
            turn.fail(self.scope.reason)
        elif flow.error and not (turn.failure or turn.prewarm):
            turn.fail(errors.stop(flow.error.msg))
        if not flow.error or (turn.outcome == known.outcome and not turn.failure):
            return known
        if flow.response and flow.response.status_code == 200 and turn.request.route.is_turn:
            flow.response.raw_content = recorded_response(turn)[2]
        known = self.record()
        builtin.show_change(flow)
        return known

    def _keep(self, known: TurnMetadata) -> Future[None] | None:
        if self._is_kept:
            return None
        self._is_kept = True
        return self.register.keep(self.turn.kept, self.flow, known)

    async def _show_request(self, may_pause: bool) -> None:
        if self.turn.cover:  # Codex writes a rollout in playback too
            self.register.notes.add(self.turn.request.thread, self.turn.cover.taken_out())
        sent = self.turn.kept.sent
        body = await offload.if_large(len(self.turn.frame), lambda: sent.body)
        if sibling_bodies.may_bring_a_credential(sent.route):
            body = self._masked_body = await offload.if_large(len(body), partial(sibling_bodies.masked, body, self.own))
        body += self._padding
        self._reviewed, self.flow.request.raw_content = True, body
        self.flow.request.timestamp_end = time.time()
        if body:
            length = (b"content-length", b"%d" % len(body))
            self.flow.request.headers.fields += (length,)
            self._shown_headers += (length,)
        if self.turn.verdicts or self.turn.outcome != "running" or self.turn.cover:  # else it is as it started
            self._record_progress()
        await self._tell_progress("request", may_pause=may_pause)

    def _spread(self) -> None:
        """Spread a held request's JSON over lines, for mitmweb's editor. Codex writes it on one."""
        body = self.flow.request.get_content(strict=False) or b""
        if self._padding and b"\n" not in body.removesuffix(self._padding):
            self._is_spread, self.flow.request.content = True, Form(self.turn.sent).spread(body)

    def _gather(self) -> None:
        if self._is_spread:
            body = self.flow.request.get_content(strict=False) or b""
            self._is_spread, self.flow.request.content = False, gathered(body)

    def _take_body(self, body: bytes) -> None:
        if body == self.turn.sent.body:
            return
        limit, self._edited = self.outbound.pipeline.limits.body, True
        if len(body) > limit:
            raise errors.too_large("the edited request", limit, "codex_max_body")
        edited = Turn.posted(self.turn.sent.route, self.turn.sent.headers, body)
        if edited.failure:
            reason = edited.failure.message.partition(": ")[2]
            raise errors.stop(f"{NOTHING_SENT}: after the edit in mitmproxy, {reason}")
        self._edit(edited.sent)

    def _edit(self, sent: Request) -> None:
        self.turn.rewrite(sent)
        self._edited = True


def _destination(request: http.Request) -> tuple[object, ...]:
    return request.method, request.scheme, request.host, request.port, request.path
