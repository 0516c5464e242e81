"""A strict stand-in for OpenAI's backend: Responses over HTTPS and WebSocket, sibling routes, and tokens."""

import asyncio
import itertools
import re
import ssl
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, Self

import attrs
from aiohttp import WSMsgType, web

from mitmcodex.protocol.jsontext import as_list, dumps, peek
from mitmcodex.testing import rules
from mitmcodex.testing.accounts import FakeAccount
from mitmcodex.testing.caching import PromptCache
from mitmcodex.testing.replies import Json, Reply, text_of
from mitmcodex.testing.serving import ServerThread

_RESPONSES = ("/backend-api/codex/responses", "/v1/responses")
_INSIDE_CHARACTER_OR_BLANK_LINE = re.compile(rb"(?<=[\xc2-\xf4])|(?<=\n)(?=\n)")
_CODEX_CLIENT = "app_EMoamEEZ73f0CkXaXp7hrann"
_POOLED_POSTS = ("/alpha/search", "/images/generations", "/images/edits", "/responses/compact", "/trace_summarize")


@attrs.define(eq=False)
class Received:
    """One request, as the backend saw it."""

    method: str
    path: str
    """With its query."""
    headers: dict[str, str] = attrs.field(repr=False)
    raw: bytes = attrs.field(repr=False)
    """The decompressed body, or the frame."""
    body: Json = attrs.field(repr=False)
    """On a socket, with the whole history as its `input`."""
    account: str | None = None
    transport: Literal["https", "socket"] = "https"
    status: int = 200
    output: list[Json] = attrs.field(factory=list, repr=False)
    hung_up: threading.Event = attrs.field(factory=threading.Event, repr=False)
    """Set if the client left before the response ended."""

    @property
    def items(self) -> list[Json]:
        return list(self.body["input"])

    @property
    def types(self) -> list[str]:
        return [item.get("type", "message") for item in self.items]

    @property
    def texts(self) -> list[str]:
        """The text of each item that has any."""
        return [text for item in self.items if (text := text_of(item))]


@attrs.define(eq=False)
class _Answer:
    """A response on a socket. A delta may name only the latest one that began."""

    seen: Received
    id: str | None = None
    sent_items: int = 0
    """How many of its items are done."""

    @property
    def history(self) -> list[Json]:
        return self.seen.items + self.seen.output


@attrs.define(eq=False, kw_only=True)
class FakeBackend:
    """OpenAI's backend on loopback, for a `with` block. It too leaves `output` empty in `response.completed`."""

    websockets: bool = False
    """False answers 426 to an upgrade."""
    binds_seals: bool = False
    """True refuses encrypted content that another account was given."""
    checks_tokens: bool = True
    guest: FakeAccount | None = None
    """Stands for every login that is not one of `accounts`."""
    is_lenient: bool = False
    """True serves Responses under any path prefix, and takes the socket's `client_metadata` keys over HTTPS too."""
    port: int = 0
    """0 takes a free one."""
    tls: ssl.SSLContext | None = None
    respond: Callable[[Received], Reply] = lambda request: Reply()
    """Decides each answer once the script has run out."""
    requests: list[Received] = attrs.field(factory=list, init=False)
    rejections: list[str] = attrs.field(factory=list, init=False)
    """Faults that a correct client never commits. A test should end with none."""
    accounts: list[FakeAccount] = attrs.field(factory=list, init=False)
    routes: dict[str, Callable[[Received], Reply]] = attrs.field(factory=dict, init=False)
    """Replaces what a path other than Responses answers with a reply's `status`, `headers` and `body`."""
    sockets_opened: int = attrs.field(default=0, init=False)
    cache: PromptCache = attrs.field(factory=PromptCache, init=False)
    _gates: dict[str, Reply] = attrs.field(factory=dict, init=False)
    _script: deque[Reply] = attrs.field(factory=deque, init=False)
    _numbers: "itertools.count[int]" = attrs.field(factory=lambda: itertools.count(1), init=False)
    _server: ServerThread = attrs.field(init=False)

    def __enter__(self) -> Self:
        app = web.Application(client_max_size=1024**3)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._server = ServerThread(app, self.tls, self.port)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self._server.port}"

    @property
    def options(self) -> dict[str, str]:
        """The proxy options that point here."""
        return upstream_options(self.url)

    @property
    def turns(self) -> list[Received]:
        """The requests for a response, refused ones too."""
        return [r for r in self.requests if r.method == "POST" and self._is_responses(r.path.partition("?")[0])]

    def account(self, name: str, **fields: Any) -> FakeAccount:
        self.accounts.append(FakeAccount(name, **fields))
        return self.accounts[-1]

    def script(self, *replies: Reply) -> None:
        """Queue the answers to the next requests that pass the backend's own checks."""
        self._script.extend(replies)

    def hold(self, path: str) -> Reply:
        """Hold the answers at this path. Each is decided at once, sets the result's `paused`, and awaits `resume`."""
        return self._gates.setdefault(path, Reply())

    def _is_responses(self, path: str) -> bool:
        return path.endswith("/responses") if self.is_lenient else path in _RESPONSES

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        headers = {name.lower(): value for name, value in request.headers.items()}
        token, workspace = headers.get("authorization", "").removeprefix("Bearer "), headers.get("chatgpt-account-id")
        account = next((a for a in self.accounts if a.accepts(token, workspace)), None)
        if account and account.api_key != request.path.startswith("/v1/"):
            account = None
        account = account or self.guest
        seen = Received(request.method, request.raw_path, headers, raw, peek(raw), account.name if account else None)
        self.requests.append(seen)
        if request.path in self.routes:
            reply = self.routes[request.path](seen)
        elif request.path == "/oauth/token":
            reply = self._refresh(seen.body)
        elif account is None and self.checks_tokens:
            reply = Reply.error(401, f"Could not use the token {token}.", code="token_expired")
        elif account and (refusal := rules.wrong_region(headers, account)):
            reply = refusal
        elif headers.get("upgrade", "").lower() == "websocket":
            if self.websockets:
                return await self._serve_socket(request, seen, account)
            reply = Reply(status=426)
        elif request.method == "POST" and self._is_responses(request.path):
            if (reply := self._decide(seen, account)).status == 200:
                return await self._serve_stream(request, seen, account, reply)
        else:
            reply = self._sibling(request.path, account)
        seen.status = reply.status
        if gate := self._gates.get(request.path):
            await _pause(gate)
        if isinstance(reply.body, str):
            return web.Response(status=reply.status, text=reply.body, content_type="text/html", headers=reply.headers)
        return web.json_response(reply.body, status=reply.status, headers=reply.headers)

    def _decide(self, seen: Received, account: FakeAccount | None) -> Reply:
        if account and account.api_key and isinstance(seen.body.get("input"), str):
            seen.body["input"] = [{"role": "user", "content": seen.body["input"]}]
        if fault := rules.malformed(seen.body, account, seen.transport == "https", self.is_lenient):
            self.rejections.append(fault)
            return Reply.error(400, fault)
        if account and (refusal := rules.over_limit(account, seen.body["model"])):
            return refusal
        if account and self.binds_seals and (refusal := rules.foreign_seal(seen.body, account)):
            return refusal
        if account and (refusal := rules.foreign_file(seen.body, account, self.accounts)):
            return refusal
        return self._script.popleft() if self._script else self.respond(seen)

    def _refresh(self, grant: Json) -> Reply:
        token = grant.get("refresh_token")
        account = next((account for account in self.accounts if token in account.issued), None)
        if account is None or account.revoked or grant.get("grant_type") != "refresh_token":
            return Reply.error(401, code="refresh_token_invalidated")
        if grant.get("client_id", _CODEX_CLIENT) != (account.client_id or _CODEX_CLIENT):
            return Reply.error(401, code="invalid_client")
        if token != account.refresh_token:
            account.revoked = True
            self.rejections.append(f"A refresh token of {account.name} was used twice.")
            return Reply.error(401, code="refresh_token_reused")
        account.refreshes += 1
        return Reply(body=account.issue_tokens())

    def _sibling(self, path: str, account: FakeAccount | None) -> Reply:
        if path.endswith("/models"):
            return Reply(body={"models": [{"slug": slug} for slug in (account.models if account else ())]})
        if account and path == "/backend-api/files":
            account.files.append(f"file-{account.name}-{len(account.files)}")
            return Reply(body={"file_id": account.files[-1]})
        if account and path == "/backend-api/wham/usage":
            return Reply(body=account.usage())
        if account and path == "/backend-api/wham/accounts/check":
            origin = f"https://127.0.0.1:{self._server.port}"
            entry = {
                "id": account.workspace,
                "workspace_backend_origin": origin,
                "account_routing_override": account.routing,
            }
            return Reply(body={"accounts": [entry]})
        if account and account.reset_credits and path == "/backend-api/wham/rate-limit-reset-credits/consume":
            account.reset_credits -= 1
            account.used_percent, account.weekly_percent, account.turns_left = 0, 0, None
            return Reply(body={"code": "reset"})
        if path.endswith(_POOLED_POSTS):
            return (account and rules.over_limit(account, "")) or Reply(body={"output": "Nothing found."})
        return Reply(status=404, body={"detail": "Not Found"})

    def _start(self, seen: Received, account: FakeAccount | None, reply: Reply) -> tuple[str, dict[str, str]]:
        """The new response's id and headers."""
        number = next(self._numbers)
        seen.output = reply.output(seen.body, number, rules.seal(account, number))
        headers = {
            "x-codex-turn-state": f"state-of-{seen.account}-{number}",
            **(account.quota_headers(seen.body.get("model", "")) if account else {}),
        }
        if account:
            account.charge(seen.body.get("model", ""))
        return f"resp_{number}", headers | dict(reply.headers)

    def _usage(self, seen: Received) -> Json:
        return self.cache.usage(seen.account, seen.body, seen.output)

    async def _events(
        self, request: web.Request, seen: Received, reply: Reply, response_id: str
    ) -> AsyncIterator[bytes]:
        for count, event in enumerate(reply.stream(response_id, seen.output, self._usage(seen))):
            if count == reply.cut_after and request.transport:
                await asyncio.sleep(0.05)  # lets the events so far arrive on their own
                request.transport.abort()
                return
            if count == reply.pause_after:
                await _pause(reply)
            if reply.interval:
                await asyncio.sleep(reply.interval)
            yield event if isinstance(event, bytes) else dumps(event)

    async def _serve_stream(
        self, request: web.Request, seen: Received, account: FakeAccount | None, reply: Reply
    ) -> web.StreamResponse:
        response_id, headers = self._start(seen, account, reply)
        response = web.StreamResponse(headers={"content-type": "text/event-stream", **headers})
        try:
            if reply.delay:
                await asyncio.sleep(reply.delay)
            await response.prepare(request)
            async for data in self._events(request, seen, reply, response_id):
                event = b"data: %b\n\n" % data
                *starts, rest = _INSIDE_CHARACTER_OR_BLANK_LINE.split(event, 3) if reply.splits_events else [event]
                for chunk in starts:
                    await response.write(chunk)
                    await asyncio.sleep(0.01)
                await response.write(rest)
        except (asyncio.CancelledError, ConnectionError):
            seen.hung_up.set()
        return response

    async def _serve_socket(
        self, request: web.Request, handshake: Received, account: FakeAccount | None
    ) -> web.StreamResponse:
        socket = web.WebSocketResponse(max_msg_size=16 * 1024 * 1024)
        await socket.prepare(request)
        handshake.status = 101
        self.sockets_opened += 1
        answer = previous = _Answer(handshake)
        sending: asyncio.Task[None] | None = None
        try:
            async for message in socket:
                frame = peek(message.data.encode()) if message.type is WSMsgType.TEXT else {}
                kind = frame.pop("type", None)
                if kind == "response.interrupt":
                    await _interrupt(socket, frame, answer if sending and sending.cancel() else None)
                elif kind == "response.create":
                    if sending:
                        await asyncio.wait([sending])
                    raw = message.data.encode()
                    seen = Received("POST", handshake.path, handshake.headers, raw, frame, handshake.account, "socket")
                    previous, answer = answer if answer.id else previous, _Answer(seen)
                    sending = asyncio.create_task(self._answer_frame(request, socket, account, answer, previous))
                    await asyncio.sleep(0)  # the frame is on record before the next one is read
        finally:
            if sending and sending.cancel():
                answer.seen.hung_up.set()
        return socket

    async def _answer_frame(
        self,
        request: web.Request,
        socket: web.WebSocketResponse,
        account: FakeAccount | None,
        answer: _Answer,
        previous: _Answer,
    ) -> None:
        seen, frame = answer.seen, answer.seen.body
        parent, prewarm = frame.pop("previous_response_id", None), frame.pop("generate", None) is False
        if parent is not None and parent != previous.id:
            reply = Reply.error(400, "Unknown previous response.", code="previous_response_not_found")
        else:
            frame["input"] = (previous.history if parent else []) + as_list(frame.get("input"))
            if not prewarm:
                self.requests.append(seen)
            reply = Reply(items=[]) if prewarm else self._decide(seen, account)
        seen.status = reply.status
        try:
            if reply.status != 200:
                body = reply.body if isinstance(reply.body, dict) else {"detail": reply.body}
                error = body.get("error") or {"message": body.get("detail")}
                await _send(socket, {"type": "error", "status": reply.status, "error": error, "headers": reply.headers})
                return
            answer.id, headers = self._start(seen, None if prewarm else account, reply)
            if reply.delay:
                await asyncio.sleep(reply.delay)
            if account and not account.api_key and not prewarm:
                await _send(socket, rules.quota_event(headers))
                state = {"x-codex-turn-state": headers["x-codex-turn-state"]}
                await _send(socket, {"type": "response.metadata", "headers": state})
            async for data in self._events(request, seen, reply, answer.id):
                answer.sent_items += data.startswith(b'{"type":"response.output_item.done"')
                await socket.send_frame(data, WSMsgType.TEXT)
            if reply.closes_socket:
                await asyncio.shield(socket.close())
        except ConnectionError:
            seen.hung_up.set()


async def _interrupt(socket: web.WebSocketResponse, frame: Json, stopped: _Answer | None) -> None:
    """Acknowledge an interrupt. If it stopped a response, end that one with the items that are done."""
    await _send(socket, {"type": "response.interrupt.accepted", "response_id": frame.get("response_id")})
    if stopped:
        stopped.seen.output = stopped.seen.output[: stopped.sent_items]
        response = {"id": stopped.id, "status": "incomplete", "incomplete_details": {"reason": "interrupted"}}
        await _send(socket, {"type": "response.incomplete", "response": {**response, "output": []}})


async def _send(socket: web.WebSocketResponse, event: Json) -> None:
    await socket.send_frame(dumps(event), WSMsgType.TEXT)


def upstream_options(origin: str) -> dict[str, str]:
    return {
        "codex_upstream": f"{origin}/backend-api/codex",
        "codex_api_upstream": f"{origin}/v1",
        "codex_token_url": f"{origin}/oauth/token",
    }


async def _pause(reply: Reply) -> None:
    while not reply.resume.is_set():
        reply.paused.set()
        await asyncio.sleep(0.01)
