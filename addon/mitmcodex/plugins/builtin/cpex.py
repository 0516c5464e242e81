"""cpex: run CPEX plugins over messages, tool outputs and tool calls."""

import asyncio
import contextlib
import logging
import tempfile
import threading
import uuid
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from mitmcodex.conversation.editing import edit_text, texts_in
from mitmcodex.plugins.api import Deny, Plugin, PluginError, Rewrite
from mitmcodex.plugins.concealing import withheld
from mitmcodex.plugins.memo import Memo, Results
from mitmcodex.plugins.settings import read_text
from mitmcodex.plugins.slot import combined
from mitmcodex.plugins.views import ToolCall, TurnView
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import Item, tool_of

_MESSAGES, _OUTPUTS, _CALLS = "prompt_pre_fetch", "tool_post_invoke", "tool_pre_invoke"
_PIECE = 200_000  # characters. CPEX refuses a payload of over a million.
_START_SECONDS = 60

type _Role = Literal["user", "assistant", "developer", "system"]


class _Blocked(Exception):
    """A CPEX plugin reported a violation."""


class Cpex(Plugin):
    timeout = 30.0

    def __init__(self, config: Path, roles: Sequence[_Role] = ("user", "assistant")) -> None:
        try:
            from cpex import framework
        except ImportError:
            raise PluginError("CPEX is not installed. In mitmcodex's folder, run: pip install '.[cpex]'.") from None
        logging.getLogger("cpex").setLevel(logging.CRITICAL)  # its messages quote payloads, and its errors reach us
        self._framework, self._roles = framework, frozenset(roles)
        self._memo: Memo[Item | Deny] = Memo(lambda result: len(result.raw) if isinstance(result, Item) else 0)
        # Its plugins compute inside their coroutines, which on the proxy's loop would stall every stream.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, name="plugin cpex", daemon=True).start()
        try:
            self._manager = asyncio.run_coroutine_threadsafe(self._start(config), self._loop).result(_START_SECONDS)
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def uses(self, hook: str) -> bool:
        return bool(self._manager.has_hooks_for(_CALLS)) if hook == "on_tool_call" else super().uses(hook)

    async def on_request(self, turn: TurnView) -> Deny | Rewrite | None:
        return combined(await self._results(turn))

    async def on_record(self, turn: TurnView) -> Rewrite | None:
        """Keep masked text out of the capture, and all text of a blocked item, since CPEX names no part."""
        results = await self._results(turn)
        return Rewrite(items={at: withheld(turn.items[at]) if isinstance(new, Deny) else new for at, new in results})

    async def on_tool_call(self, turn: TurnView, call: ToolCall) -> Deny | None:
        """Deny a call that a CPEX plugin blocks. Calls cannot be edited, so masking is ignored."""
        text = _encodable(call.arguments)
        payload = self._framework.ToolPreInvokePayload(
            name=call.name, args=jsontext.peek(text.encode()) or {"input": text}
        )
        try:
            await self._submit(self._invoke(_CALLS, payload))
        except _Blocked as violation:
            return Deny(violation)
        return None

    async def aclose(self) -> None:
        try:
            await self._submit(self._manager.shutdown())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _results(self, turn: TurnView) -> Results[Item | Deny]:
        return await self._memo.map(turn.items, lambda item: self._submit(self._screen(turn, item)))

    def _serve(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()

    def _submit[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _start(self, config: Path) -> Any:
        """Load CPEX's plugins and check them, since it takes a missing file or a wrong `kind` in silence."""
        from cpex.framework.manager import TenantPluginManager

        with tempfile.TemporaryDirectory() as folder:  # CPEX reads only a file, and only in UTF-8
            copy = Path(folder) / config.name
            copy.write_text(read_text(config), encoding="utf-8")
            manager = TenantPluginManager(str(copy))
        await manager.initialize()
        for wanted in manager.config.plugins or []:
            if wanted.mode != self._framework.PluginMode.DISABLED and manager.get_plugin(wanted.name) is None:
                raise PluginError(f"{config}: CPEX cannot load {wanted.name}. Check its kind, hooks and config.")
        if not any(map(manager.has_hooks_for, (_MESSAGES, _OUTPUTS, _CALLS))):
            raise PluginError(f"{config} loads no plugin with one of the hooks {_MESSAGES}, {_OUTPUTS} or {_CALLS}.")
        return manager

    async def _screen(self, turn: TurnView, item: Item) -> Item | Deny | None:
        hook = _OUTPUTS if item.is_tool_output else _MESSAGES if item.role in self._roles else None
        if hook is None or not self._manager.has_hooks_for(hook):
            return None
        calls = (tool_of(c) for c in reversed(turn.items) if c.call_id == item.call_id and c.is_tool_call)
        tool = next(calls, item.name) if hook == _OUTPUTS else ""
        texts = {text: text for text in texts_in(item)}
        try:
            for text in filter(None, texts):
                encodable = _encodable(text)
                result = "".join([await self._filter(hook, tool, piece) for piece in _pieces(encodable)])
                texts[text] = text if result == encodable else result
        except _Blocked as violation:
            return Deny(violation)
        edited = edit_text(item, texts.__getitem__)
        return None if edited is item else edited

    async def _filter(self, hook: str, tool: str, text: str) -> str:
        if hook == _OUTPUTS:
            result = (await self._invoke(hook, self._framework.ToolPostInvokePayload(name=tool, result=text))).result
        else:
            payload = self._framework.PromptPrehookPayload(prompt_id="turn", args={"text": text})
            result = (await self._invoke(hook, payload)).args.get("text")
        if not isinstance(result, str):
            raise PluginError(f"a CPEX plugin's {hook} gave back something other than text")
        return result

    async def _invoke(self, hook: str, payload: Any) -> Any:
        context = self._framework.GlobalContext(request_id=uuid.uuid4().hex)
        result, _ = await self._manager.invoke_hook(hook, payload, context)
        if not result.continue_processing:
            violation = result.violation
            raise _Blocked(f"{violation.reason} ({violation.code})" if violation else "a CPEX plugin blocked it")
        return result.modified_payload or payload


def _encodable(text: str) -> str:
    """Replace lone surrogates, on which CPEX fails."""
    return text.encode(errors="replace").decode()


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text at line ends, or else at spaces, so that nothing to be found is cut in two."""
    start = 0
    while len(text) - start > _PIECE:
        limit = start + _PIECE
        end = text.rfind("\n", start, limit) + 1 or text.rfind(" ", start, limit) + 1 or limit
        yield text[start:end]
        start = end
    yield text[start:]
