"""What the terminal shows: how to point Codex here, one line for each turn, and history faults as they happen."""

import logging
import sys
import time

import attrs
from mitmproxy import ctx, http, log

from mitmcodex.captures.metadata import TurnMetadata
from mitmcodex.channel import sender
from mitmcodex.channel.events import Listening, Notice
from mitmcodex.conversation.turn import Turn
from mitmcodex.display.news import ACTION_FAILED, News
from mitmcodex.lint.checker import Checker
from mitmcodex.mitm.flows import flow_kind, metadata_of, stored_news
from mitmcodex.mitm.internals import builtin
from mitmcodex.protocol.text import one_line, printable

logger = logging.getLogger(__name__)


_MAX_WARNINGS = 5
"""For one turn. A history that was cut in two can have thousands of faults."""


@attrs.define(eq=False)
class TurnLog:
    name: str = "codex-log"
    _checker: Checker = attrs.field(factory=Checker)

    def running(self) -> None:
        """Hide mitmdump's own lines for turns and sockets, unless the user asks for more detail."""
        builtin.dump_only(lambda flow: flow_kind(flow) not in ("turn", "socket") or ctx.options.flow_detail > 1)

    def response(self, flow: http.HTTPFlow) -> None:
        if flow_kind(flow) == "turn" and builtin.is_mitmdump() and (known := metadata_of(flow)):
            self.print_line(flow, known, stored_news(flow) or News())

    error = response

    def print_line(self, flow: http.HTTPFlow, known: TurnMetadata, told: News) -> None:
        """Print a turn's line in place of mitmdump's own, so that -q and filters apply to it."""
        if not known.prewarm and (output := builtin.dump_output(flow)):
            clock = time.strftime("%H:%M:%S", time.localtime(flow.request.timestamp_start))
            output.write(_encodable(f"[{clock}] {_turn_line(flow, known, told)}\n"))
            output.flush()

    def check(self, turn: Turn) -> None:
        faults = self._checker.check(turn) if turn.request.route.is_turn else []
        lines = [f"{fault.kind}: {fault.message}" for fault in faults[:_MAX_WARNINGS]]
        if len(faults) > _MAX_WARNINGS:
            lines.append(f"{len(faults) - _MAX_WARNINGS} more. `mitmcodex lint` lists them all, from a capture.")
        for line in lines:
            say(f"History fault in thread {one_line(turn.request.thread) or '-'}: {line}", logging.WARNING)


def _turn_line(flow: http.HTTPFlow, known: TurnMetadata, told: News) -> str:
    """Summarise a turn, with its action before its ending. The log gets no prompt and no output."""
    action = " ".join(filter(None, [f"[{ACTION_FAILED}]" * told.has_failure, told.action]))
    facts = known.summary(is_resent=bool(flow.is_replay)).removesuffix(f" | {known.ending}")
    return one_line(" | ".join(filter(None, [facts, action, known.ending])), 1000)


def say_base_url(source: str) -> None:
    host, port = min(builtin.listen_addresses(), key=lambda address: ":" in address[0])[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
    lines = [f'openai_base_url = "http://{host}:{port}/backend-api/codex"']
    if host in ("127.0.0.1", "[::1]"):  # Codex needs another origin for this one, and only loopback has two names
        lines.append(f'chatgpt_base_url = "http://localhost:{port}/backend-api/"')
    advice = f"Put {'these lines' if lines[1:] else 'this line'} at the top of Codex's config.toml:"
    for line in (f"mitmcodex {source}. {advice}", *lines):
        say(line)
    if not any(map(flow_kind, builtin.listed_flows())):
        builtin.set_console_heading("\n".join([advice, *lines]))
    sender.send(Listening(port))


def say(line: str, level: int = logging.INFO) -> None:
    """Log a line that any console can encode."""
    logger.log(level, _encodable(line))


def notify(line: str, level: int = logging.INFO, topic: str = "") -> None:
    """Tell the user something that they must not miss, such as that money is spent, whatever the log's level."""
    sender.send(Notice(printable(line), is_warning=level >= logging.WARNING, topic=topic))
    level = max(level, log.ALERT) if not builtin.is_mitmdump() else level  # a UI shows an alert in its status bar
    say(line, level)
    if "termlog_verbosity" in ctx.options and level < logging.getLevelName(ctx.options.termlog_verbosity.upper()):
        print(_encodable(line), file=sys.stderr)


def _encodable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)
