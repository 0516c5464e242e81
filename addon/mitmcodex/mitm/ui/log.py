"""What the terminal shows: how to point Codex here, and one line for each turn."""

import logging
import sys
import time
from collections.abc import Callable

import attrs
from mitmproxy import ctx, flow, http

from mitmcodex.accounts.store import StoreError
from mitmcodex.captures import metadata
from mitmcodex.mitm.serve.turn_flows import kind_of
from mitmcodex.mitm.services import Services
from mitmcodex.protocol.text import one_line

logger = logging.getLogger(__name__)


@attrs.define(eq=False)
class Report:
    services: Services
    name: str = "codex-report"

    def running(self) -> None:
        if dumper := ctx.master.addons.get("dumper"):
            dumper.match = _without_turns(type(dumper).match.__get__(dumper))
        listening = ctx.master.addons.get("proxyserver").listen_addrs()
        if listening and self.services.is_configured:
            host, port = min(listening, key=lambda address: ":" in address[0])[:2]
            host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
            say(f"mitmcodex {self._source()}. Put this line at the top of Codex's config.toml:")
            say(f'openai_base_url = "http://{host}:{port}/backend-api/codex"')

    def response(self, flow: http.HTTPFlow) -> None:
        """The line takes the place of mitmdump's own, so -q and filters apply. The UIs show it as a comment."""
        if kind_of(flow) == "turn" and not (known := flow.metadata[metadata.KEY]).get("prewarm"):
            dumper = ctx.master.addons.get("dumper")
            if dumper and type(dumper).match(dumper, flow):
                clock = time.strftime("%H:%M:%S", time.localtime(flow.request.timestamp_start))
                dumper.outfp.write(_encodable(f"[{clock}] {one_line(str(known.get('comment', '')), 1000)}\n"))
                dumper.outfp.flush()

    error = response

    def _source(self) -> str:
        if self.services.recording:
            return "answers from a recording"
        try:
            accounts = self.services.ledger.accounts() if self.services.uses_pool else []
        except StoreError as error:
            logger.error(f"mitmcodex: {error}")
            return "cannot open its pool"
        return f"uses the accounts {', '.join(a.name for a in accounts)}" if accounts else "uses Codex's own login"


def say(line: str, level: int = logging.INFO) -> None:
    """Log a line that any console can encode, and that a pipe gets at once."""
    logger.log(level, _encodable(line))
    if ctx.master.addons.get("dumper"):
        sys.stdout.flush()


def _encodable(text: str) -> str:
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _without_turns(match: Callable[[flow.Flow], bool]) -> Callable[[flow.Flow], bool]:
    """At its default detail, mitmdump would mark_dead each turn's line under a line for every frame."""
    return lambda shown: (kind_of(shown) not in ("turn", "socket") or ctx.options.flow_detail > 1) and match(shown)
