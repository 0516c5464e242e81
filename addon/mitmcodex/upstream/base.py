"""The one narrow interface that the network sits behind."""

from typing import Protocol

from mitmcodex.protocol.answer import Answer, Download
from mitmcodex.protocol.credentials import Credentials
from mitmcodex.protocol.request import Request


class Upstream(Protocol):
    """Both methods raise `Failure`, and so does reading what they return."""

    async def respond(self, request: Request, credentials: Credentials) -> Answer:
        """Start a response. An error status is a `Failure`."""

    async def fetch(self, request: Request, credentials: Credentials) -> Download:
        """Call a sibling route. An error status is a response like any other."""
