"""otel: send a trace of each prompt to an OpenTelemetry collector."""

import asyncio
import threading
from collections.abc import Mapping

from mitmcodex.plugins import Plugin, PluginError, Price, Response, Turn

_SECONDS_TO_FLUSH = 3.0


class Otel(Plugin):
    mode = "observe"
    timeout = 30.0  # the price table may have to load
    runs_in_replay = False

    def __init__(self, text: bool = False, prices: Mapping[str, Price] | None = None, proxy: str | None = None) -> None:
        try:
            from mitmcodex.plugins.builtin import otel_export, otel_spans
        except ImportError:
            raise PluginError(
                "the OpenTelemetry SDK is not installed. In mitmcodex's folder, run: pip install '.[otel]'."
            ) from None
        self._provider = otel_export.provider(proxy)
        self._traces = otel_spans.Traces(self._provider.get_tracer("mitmcodex"), text, prices)
        self._lock = threading.Lock()

    def on_audit(self, turn: Turn, response: Response) -> None:
        """Queue the turn's spans. The SDK sends them from a thread of its own, and drops the oldest when it is full."""
        with self._lock:
            self._traces.take(turn, response)

    async def aclose(self) -> None:
        flushing = threading.Thread(target=self._flush, name="plugin otel", daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _SECONDS_TO_FLUSH)
        if flushing.is_alive():
            raise PluginError(f"the collector did not take the last spans within {_SECONDS_TO_FLUSH:g} s")

    def _flush(self) -> None:
        with self._lock:
            self._traces.close()
        self._provider.shutdown()
