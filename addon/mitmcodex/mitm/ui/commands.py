"""The `codex.*` commands of mitmproxy and mitmweb."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
from mitmproxy import ctx, log, types
from mitmproxy import flow as flows
from mitmproxy.exceptions import CommandError

from mitmcodex.accounts.account import Account
from mitmcodex.accounts.status import local_time, notes, status_of
from mitmcodex.accounts.store import StoreError
from mitmcodex.captures import saving
from mitmcodex.display import layout, pages
from mitmcodex.mitm.flows import command, metadata_of
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.options import Settings
from mitmcodex.mitm.ui import turns, views
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.text import counted, printable


@attrs.define(eq=False, slots=False)
class Commands:
    _settings: Callable[[], Settings]
    _accounts: Callable[[], list[Account]]
    name: str = "codex-commands"

    @command("codex.show")
    def show(self, flow: flows.Flow) -> Sequence[str]:
        """Show a turn on one page: what is new, the answer, what happened on the way, and the history."""
        turn = turns.require_turn(flow)
        compared = turns.comparison(flow, _box_width()) if turn.resent else ""
        page = [*turns.unsent_edit(flow), *pages.brief_page(turn)]
        return [*compared.splitlines(), *[""] * bool(compared), *_lines(page)]

    @command("codex.list")
    def all_turns(self) -> Sequence[str]:
        """List the turns that the flow list shows, under their threads."""
        return turns.table(_box_width())

    @command("codex.turns")
    def thread_turns(self, flow: flows.Flow) -> Sequence[str]:
        """List the turns in this flow's thread."""
        return turns.table(_box_width(), turns.thread_of(flow))

    @command("codex.thread")
    def thread(self, flow: flows.Flow) -> None:
        """Show only this flow's thread in the flow list."""
        meta = metadata_of(flow)
        if not (meta and meta.thread):
            raise CommandError("This flow names no thread. Choose one of Codex's turns or sockets.")
        pattern = re.sub(r"[^\w-]", ".", meta.thread)
        if builtin.is_mitmweb():  # it would obey the option, but neither show it nor clear it
            raise CommandError(f"In mitmweb, put this in the Search box, under Flow List: ~comment {pattern[-8:]}")
        ctx.options.view_filter = f'~meta "[^_]thread.: .{pattern}.,"'

    @command("codex.diff")
    def diff(self, flow: flows.Flow) -> Sequence[str]:
        """Show what changed since the thread's previous turn, and where the cached prefix broke."""
        return _lines(turns.diff_page(flow))

    @command("codex.pool")
    def pool(self) -> Sequence[str]:
        """Show each account's state and quota."""
        if self._settings().playback:
            return ["The pool is not in use: answers come from codex_replay."]
        if not self._settings().pool:
            return ["The pool is not in use: codex_pool is false."]
        try:
            accounts = [status_of(account, time.time()) for account in self._accounts()]
        except StoreError as error:
            raise CommandError(str(error)) from None
        lines = []
        for status in accounts:
            lines.append(f"{status['name']} ({status['plan'] or status['kind']}) {status['detail']}")
            for window in (window for limit in status["limits"] for window in limit["windows"]):
                resets = f", resets {local_time(window['reset_at'])}" if window["reset_at"] else ""
                lines.append(f"    {window['title']}: {window['used_percent']:.0f}% used{resets}")
            lines += [f"    {line}" for line in notes(status)]
            lines += [f"    only in {printable(folder)}" for folder in status["folders"]]
        return lines or ["The pool is empty, so Codex's own login is used. Run: mitmcodex accounts login NAME"]

    @command("codex.export")
    def export(self, chosen: Sequence[flows.Flow], path: types.Path) -> None:
        """Write the turns among these flows to a Markdown file."""
        ordered = sorted(chosen, key=lambda flow: flow.timestamp_created)
        kept = [flow for flow in ordered if (meta := metadata_of(flow)) and meta.kind == "turn" and not meta.prewarm]
        if not kept:
            raise CommandError("None of these flows is one of Codex's turns, so nothing was written.")
        try:
            Path(path).parent.stat()  # a folder that is missing is most likely misspelt
            with saving.replacing(Path(path), saving.EXPORT, private=True) as file:
                file.write(saving.EXPORT_MARK)
                for section in pages.story(filter(None, map(turns.turn_of, kept))):
                    file.write(f"{layout.as_markdown([section])}\n".encode())
        except OSError as error:
            raise CommandError(f"Cannot write {path}: {error.strerror or error}.") from None
        say(f"Wrote {counted(len(kept), 'turn')} to {path}.", log.ALERT)


def _lines(page: list[layout.Section]) -> list[str]:
    return layout.as_text(page, _box_width()).split("\n")


def _box_width() -> int:
    """Return the width of the console's result box, which is four fifths of the screen."""
    return views.width() * 4 // 5 - 4
