"""Ask a turn again, through the plugins and the pool: for mitmproxy's replay, and for `mitmcodex resend`."""

import time
from collections.abc import Callable, Sequence

import attrs
from mitmproxy import flow as flows
from mitmproxy import http

from mitmcodex.accounts import status
from mitmcodex.accounts.choosing import Availability, availability_of
from mitmcodex.accounts.pool import Pool
from mitmcodex.accounts.store import StoreError
from mitmcodex.captures.guard_notes import without_guarded_text
from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.captures.record import CapturedTurn, recorded_response
from mitmcodex.captures.recording.lines import LOST
from mitmcodex.conversation.retargeting import retargeted, with_lite_header
from mitmcodex.conversation.turn import Turn
from mitmcodex.display.form import Form
from mitmcodex.mitm.files.flowfile import record_of
from mitmcodex.mitm.flows import ASKED_AGAIN, command, flow_kind, metadata_of, record_turn, take_credentials
from mitmcodex.mitm.internals import builtin, hooks
from mitmcodex.mitm.internals.flow_format import forget_backup
from mitmcodex.mitm.internals.messages import make_request, make_response
from mitmcodex.mitm.serve.draining import InFlight
from mitmcodex.mitm.serve.outbound import Outbound
from mitmcodex.mitm.serve.turn_flows import WHILE_RUNNING, Keep, written
from mitmcodex.pipeline.cancellation import CancelScope
from mitmcodex.pipeline.steps import Pipeline
from mitmcodex.playback.stable import without_replayed_reasoning
from mitmcodex.plugins.chain import Chain
from mitmcodex.protocol import errors
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.errors import Failure
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import Route
from mitmcodex.protocol.text import one_line

_NEVER_SERVE = (Availability.DISABLED, Availability.DEAD, Availability.NOT_ALLOWED)
GET_AN_ACCOUNT = "Run `mitmcodex accounts login NAME` to add one."
_BIND_AN_ACCOUNT = "Bind one with `mitmcodex accounts set NAME --folder DIR`, or add one with `accounts login NAME`."
_EARLIER = "when it was first sent"


def refusal(outbound: Outbound, before: CapturedTurn, *, has_login: bool = False) -> Failure | None:
    """Return why the turn cannot be resent, if that is known before any plugin or backend sees it."""
    if before.meta.socket and not before.meta.complete:
        return errors.stop("this turn was refused before its history was rebuilt, so it cannot be sent.")
    if LOST in before.request.items:
        return errors.stop("a part of this turn's history was on a damaged line of its file, so it cannot be sent.")
    if outbound.https is None or has_login or before.meta.prewarm:
        return None
    if before.url and not outbound.settings.backends.route_to(before.method, before.url):
        backends = outbound.settings.backends
        return errors.stop(
            f"nothing was sent: this turn went to {one_line(before.url, 200)}, and the pool's logins go only to "
            f"{backends.chatgpt} and {backends.api}. Set codex_upstream if that server is yours, or ask these "
            "instead: edit the flow's URL, or give `mitmcodex resend` --any-upstream."
        )
    if reason := _lack_of_accounts(outbound, turn_for(before.request, before)):
        return errors.failure(401, "no_login", f"nothing was sent: a capture holds no login, and {reason}")
    return None


def unguarded(outbound: Outbound, before: TurnMetadata) -> Failure | None:
    """Refuse a turn that a plugin denied, if the capture lacks its text or that plugin is not loaded now."""
    plugins = outbound.pipeline.plugins
    loaded = [slot.name for slot in plugins.slots] if isinstance(plugins, Chain) else []
    for verdict in before.verdicts:
        kept_back = (verdict.phase, verdict.action, verdict.enforced) == ("request", "deny", True)
        if kept_back and verdict.plugin in before.withheld:
            return errors.stop(
                f"nothing was sent: the plugin {one_line(verdict.plugin, 40)} denied this request, and the capture "
                "lacks the text that it denied. Edit the text to send the rest."
            )
        if kept_back and verdict.plugin not in loaded:
            return errors.stop(
                f"nothing was sent: the plugin {one_line(verdict.plugin, 40)} denied this request, and is not loaded "
                "now. Load it with --set codex_plugin_config=FILE (in observe mode, to overrule it), or edit the text."
            )
    return None


def _lack_of_accounts(outbound: Outbound, turn: Turn) -> str:
    pool, now = outbound.pipeline.payer, time.time()
    if not isinstance(pool, Pool):
        return "codex_pool is false. Set it to true."
    try:
        if not pool.store.accounts():
            return f"the pool is empty. {GET_AN_ACCOUNT}"
        accounts = pool.accounts_for(turn)
    except StoreError as error:
        return f"the pool cannot be used: {error}"
    except Failure as failure:
        return f"{failure.message.removeprefix('mitmcodex: ')} {_BIND_AN_ACCOUNT}"
    if all(availability_of(account, now) in _NEVER_SERVE for account in accounts):
        return f"no account can be used: {status.summary(accounts, now, '')} {GET_AN_ACCOUNT}"
    return ""


def turn_for(request: Request, before: CapturedTurn) -> Turn:
    """Make the turn that resends `request`, which is that of `before`, perhaps edited or for another model."""
    if request.route.is_turn and request.opaque is None:
        first = before.request
        if one_line(first.model) != before.meta.model:
            first = first.with_fields(model=before.meta.model)
        request = with_lite_header(request) if before.from_rollout else request
        request = without_replayed_reasoning(retargeted(request, first))
    try:
        request = without_guarded_text(request, before.meta.thread)
    except Failure as failure:
        return Turn(attrs.evolve(request, opaque=b""), failure=failure, resent=True)
    turn = Turn.posted(request.route, request.headers, request.body)
    return attrs.evolve(turn, prewarm=before.meta.prewarm, resent=True)


def facts_of(turn: Turn, before: TurnMetadata, *, edited: bool) -> TurnMetadata:
    """Return the metadata of a resend. It keeps the notes of earlier rewrites, since the body still has them."""
    known = TurnMetadata.of(turn, before.number, edited=edited or before.edited)
    rewrites = [
        attrs.evolve(verdict, reason=f"{verdict.reason.removesuffix(f', {_EARLIER}')}, {_EARLIER}")
        for verdict in before.rewrites
    ]
    withheld = list(dict.fromkeys(before.withheld + known.withheld))
    known = attrs.evolve(known, verdicts=rewrites + known.verdicts, first_asked=before.first_asked, withheld=withheld)
    return known.in_thread(before.named_thread) if before.thread_name else known


@attrs.define(eq=False)
class Resend:
    """Takes over mitmproxy's replay of turns, which would use no login or policy, and overwrite the first answer."""

    outbound: Callable[[], Outbound]
    keep: Keep
    in_flight: InFlight
    name: str = "codex-resend"
    _unedited: dict[str, http.Request] = attrs.field(factory=dict)
    """For each queued flow that the user has edited, its request as it was."""

    @command("replay.client")
    def replay(self, chosen: Sequence[flows.Flow]) -> None:
        """Add flows to the replay queue. A turn of Codex's gets a new flow, so that its first answer stays."""
        builtin.start_replay([self._to_send(flow) for flow in chosen])

    def _to_send(self, flow: flows.Flow) -> flows.Flow:
        known = metadata_of(flow)
        if not (isinstance(flow, http.HTTPFlow) and known and known.kind == "turn") or flow.live or flow.intercepted:
            return flow
        again = flow if known.copied else flow.copy()
        if flow.modified():
            (pristine := flow.copy()).revert()
            self._unedited[again.id] = pristine.request
            if again is not flow:  # the edit belongs to the new flow, and the old answer to the old request
                flow.request = pristine.request
        forget_backup(again)
        again.is_replay, again.response, again.error = "request", None, None
        if again is not flow:
            again.marked, again.timestamp_created = "", time.time()
        unsent = attrs.evolve(known, outcome="running", copied=False, moved_from="", attempts=[], usage=None)
        first_asked = known.first_asked or flow.request.timestamp_start
        unsent = attrs.evolve(unsent, error_code="", error_message="", first_asked=first_asked)
        unsent = attrs.evolve(unsent, seconds=None, held=0.0, pacing=[], response_id="", answered_by="")
        record_turn(again, unsent, drops_comment=again is not flow)
        builtin.add_to_list(again)
        if again is not flow:  # mitmweb stays on this row, and the new one may be out of sight
            flow.metadata[ASKED_AGAIN] = flow.id
            builtin.show_change(flow)
        return again

    async def request(self, flow: http.HTTPFlow) -> None:
        known = metadata_of(flow) if flow.live and flow.is_replay == "request" else None
        if known is None or known.kind not in ("turn", "sibling"):
            return
        # Should anything below raise, mitmproxy carries on, and this keeps it from dialling.
        flow.response = http.Response.make(500, errors.stop("the replay failed. See the log.").as_body())
        async with self.in_flight:
            await self._resend(flow, known)

    async def _resend(self, flow: http.HTTPFlow, known: TurnMetadata) -> None:
        assert flow.response
        started, outbound, login = time.time(), self.outbound(), take_credentials(flow.request)
        current, unedited = record_of(flow, known), self._unedited.pop(flow.id, flow.request)
        before = attrs.evolve(current, body=unedited.get_content(strict=False) or b"")
        configured = outbound.settings.backends.route_to(current.method, current.url)
        route = configured or Route(current.method, known.target)
        is_redirected = not configured and unedited.url != flow.request.url
        turn, pipeline = (
            turn_for(attrs.evolve(current.request, route=route).encoded_as(current.body), before),
            outbound.pipeline,
        )
        kept_back = unguarded(outbound, known) if Form(current.request).texts == Form(before.request).texts else None
        if failure := kept_back or refusal(outbound, current, has_login=bool(login) or is_redirected):
            turn.fail(failure)
        elif not configured and outbound.https:
            upstream, payer = outbound.detour(current.url)
            pipeline = attrs.evolve(pipeline, upstream=upstream, payer=payer)
        own = Credentials(login, is_api_key=route.on_api_path)
        if route.is_turn:
            await _run_until_killed(pipeline, turn, own, flow)
        elif (download := await pipeline.fetch(turn, own, CancelScope(), None)) and not turn.failure:
            flow.response = make_response(download.status, download.headers, await download.read(pipeline.limits.body))
        if route.is_turn or turn.failure:
            flow.response = make_response(*recorded_response(turn))
        flow.response.timestamp_end = time.time()
        edited = current.body != before.body or unedited.url != flow.request.url
        flow.request.headers = make_request(current.method, current.url, turn.sent.headers).headers
        turn = turn.kept
        flow.request.content = turn.sent.body
        flow.request.timestamp_start = flow.request.timestamp_end = started
        after = facts_of(turn, known, edited=edited)
        if kept_back:  # so a replay of this flow is refused too
            after = attrs.evolve(after, verdicts=known.verdicts, withheld=known.withheld)
        forget_backup(flow)
        record_turn(flow, after)
        await written(self.keep(turn, flow, after))

    def response(self, flow: http.HTTPFlow) -> None:
        """Drop a turn's backup, since a revert would go back to before the answer and lose it."""
        if flow.live and flow_kind(flow) == "turn":
            forget_backup(flow)

    error = response


async def _run_until_killed(pipeline: Pipeline, turn: Turn, own: Credentials, flow: http.HTTPFlow) -> None:
    scope = CancelScope()
    hooks.on_kill(flow, lambda: scope.cancel(errors.stop("this resend was killed in mitmproxy.")))
    if builtin.is_mitmweb():
        flow.request.content = (flow.request.get_content(strict=False) or b"") + WHILE_RUNNING
    guard, flow.response = flow.response, None  # the UIs would show it as the answer
    forget_backup(flow)
    builtin.show_change(flow)
    try:
        await pipeline.run(turn, own, scope, None, None)
    finally:
        flow.response = guard
        hooks.forget_kill(flow)
