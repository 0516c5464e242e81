"""Change what is new in a turn without searching its JSON: a view that mitmproxy can encode back, and commands."""

from collections.abc import Callable

import attrs
from mitmproxy import flow as flows
from mitmproxy import http, log
from mitmproxy.contentviews import InteractiveContentview, Metadata
from mitmproxy.exceptions import CommandError

from mitmcodex.display.form import BadForm, Form, with_setting
from mitmcodex.mitm.flows import command
from mitmcodex.mitm.internals import builtin
from mitmcodex.mitm.ui import turns
from mitmcodex.mitm.ui.log import say
from mitmcodex.protocol.request import Request


class EditView(InteractiveContentview):
    name = "Codex-edit"

    def prettify(self, data: bytes, metadata: Metadata) -> str:
        if isinstance(metadata.http_message, http.Request) and metadata.flow and turns.turn_of(metadata.flow):
            return Form(turns.draft_of(metadata.flow).request).text()
        return "This view is for the request of one of Codex's turns. Choose the view auto."

    def reencode(self, prettified: str, metadata: Metadata) -> bytes:
        if not (metadata.flow and isinstance(metadata.http_message, http.Request)):
            raise CommandError("Only a turn's request can be edited with this view.")
        return _body_after(metadata.flow, lambda form: form.filled(prettified))


@attrs.define(eq=False, slots=False)
class Editing:
    name: str = "codex-editing"
    _drafts: dict[str, str] = attrs.field(factory=dict)
    """By flow id, a form that could not be used."""

    @command("codex.edit")
    def edit(self, flow: flows.Flow) -> None:
        """Open a turn's new items, model and effort in your editor."""
        if not builtin.console_width():
            raise CommandError("Only the console has an editor. Use codex.set or codex.replace.")
        blank = Form(turns.draft_of(flow).request).text()
        text = self._drafts[flow.id] = builtin.edit_in_console(self._drafts.get(flow.id) or blank)
        _change(flow, lambda form: form.filled(text))
        del self._drafts[flow.id]

    @command("codex.set")
    def set(self, flow: flows.Flow, name: str, value: str) -> None:
        """Set a turn's model, its effort, or the text of its last new item."""
        if name == "text":
            _change(flow, lambda form: form.with_last_text(value))
        else:
            _change(flow, lambda form: with_setting(form.request, name, value))

    @command("codex.replace")
    def replace(self, flow: flows.Flow, old: str, new: str) -> None:
        """Replace a text wherever a turn's new items have it."""
        _change(flow, lambda form: form.replacing(old, new))


def _change(flow: flows.Flow, change: Callable[[Form], Request]) -> None:
    body = _body_after(flow, change)
    assert isinstance(flow, http.HTTPFlow)
    if flow.live and not (flow.intercepted and flow.response is None):
        raise CommandError("This turn has gone out. When it has ended, you can edit and replay it.")
    if body != flow.request.get_content(strict=False):
        flow.backup()
        flow.request.content = body
        builtin.show_change(flow)
        say(f"Edited. {'Resume' if flow.live else 'Replay'} the turn to send it.", log.ALERT)


def _body_after(flow: flows.Flow, change: Callable[[Form], Request]) -> bytes:
    turn = turns.draft_of(flow)
    try:
        if turn.request.opaque is not None:
            raise BadForm("the request is not JSON")
        changed = change(Form(turn.request))
    except BadForm as error:
        raise CommandError(f"Nothing was changed: {error}.") from None
    return turn.body if changed is turn.request else changed.body + turn.body[len(turn.body.rstrip()) :]
