"""Describe a turn that has ended, for `on_response` and `on_audit`."""

import time
from collections.abc import Sequence

import attrs

from mitmcodex.conversation.prices import tier_of
from mitmcodex.conversation.reply import AssembledReply
from mitmcodex.conversation.turn import QUOTED_MESSAGE, Turn
from mitmcodex.plugins.concealing import Concealment
from mitmcodex.plugins.views import Response, Ruling
from mitmcodex.protocol.items import Item
from mitmcodex.protocol.jsontext import as_text
from mitmcodex.protocol.request import Request


def response_of(turn: Turn, rulings: Sequence[Ruling]) -> Response:
    return Response(
        id=turn.reply.id,
        outcome=turn.outcome,
        items=tuple(AssembledReply.of(turn.reply.received).items),
        usage=turn.reply.usage,
        account=turn.account,
        started_at=turn.started_at,
        first_output=turn.first_output,
        seconds=turn.elapsed(time.time()),
        model=as_text(turn.reply.response.get("model")),
        attempts=turn.attempts,
        verdicts=tuple(rulings),
        error_code=turn.failure.code if turn.failure else "",
        error_message=turn.failure.message.partition(QUOTED_MESSAGE)[0] if turn.failure else "",
        asked_model=turn.sent.model,
        tier=tier_of(turn.sent, turn.reply.response),
    )


async def as_guarded(
    turn: Turn, rulings: Sequence[Ruling], concealment: Concealment | None
) -> tuple[Request, int, Response]:
    """Return the request, the start of its new items, and the response, with only the text that the guards left."""
    kept = turn.kept
    request = kept.request if kept.request.model == turn.sent.model else kept.request.with_fields(model=turn.sent.model)
    response = response_of(kept, rulings)
    if concealment:
        texts = [response.error_message, *(verdict.reason for verdict in kept.verdicts)]
        said = {text: Item.message("assistant", text) for text in texts if text}
        left = await concealment.for_audit(turn, (*said.values(), *response.items))
        guarded = {"": ""} | {text: item.text for text, item in zip(said, left, strict=False)}
        error, *reasons = (guarded[text] for text in texts)
        verdicts = tuple(attrs.evolve(each, reason=reason) for each, reason in zip(rulings, reasons, strict=True))
        attempts = tuple(attrs.evolve(attempt, message="") for attempt in response.attempts)
        response = attrs.evolve(
            response, items=left[len(said) :], error_message=error, verdicts=verdicts, attempts=attempts
        )
    return request, kept.new_from, response
