"""What the backend keeps for one account alone: uploaded files and stored responses.

A request that names one can be served only there. Each holder is kept as a pin, so it outlasts a restart.
"""

import time

from mitmcodex.accounts.account import Pin
from mitmcodex.accounts.login import digest
from mitmcodex.accounts.store_cache import StoreCache
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.routes import FILES, Route

_TOUCH_INTERVAL = 3600.0


def named_in(request: Request) -> set[str]:
    """Return the ids of the files, stored responses and conversations that the request names."""
    files = [found for item in request.items for found in item.file_ids]
    conversation = request.get("conversation")
    others = request.get("previous_response_id"), conversation, as_object(conversation).get("id")
    return {*files, *filter(None, map(as_text, others))}


def note(store: StoreCache, stored_id: str, account: str) -> None:
    if stored_id:
        store.set_pin(_key(stored_id), Pin(account, time.time()))


def holder(store: StoreCache, stored_id: str) -> str | None:
    """Return the account that holds the file or response, if that is known, and renew the record of it."""
    now = time.time()
    if (pin := store.pin(_key(stored_id), now)) and now - pin.used_at > _TOUCH_INTERVAL:
        note(store, stored_id, pin.account)
    return pin.account if pin else None


def holder_at(store: StoreCache, route: Route) -> str | None:
    """Return the account that holds the file in this route's path, if that is known."""
    return holder(store, route.path.split("/")[1]) if route.name.startswith(f"{FILES}/") else None


def _key(stored_id: str) -> str:
    return f"holds {digest(stored_id)}"
