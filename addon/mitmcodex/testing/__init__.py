"""Real parts and one fake for testing the proxy, plugins, or anything that drives Codex.

Everything here stays on loopback, and keeps its state in temporary folders.
"""

from mitmcodex.launch.codex import find_codex
from mitmcodex.testing.accounts import FakeAccount
from mitmcodex.testing.backend import FakeBackend, Received
from mitmcodex.testing.client import Exchange, HandshakeRefused, ScriptedClient
from mitmcodex.testing.codex import Codex, CodexTurn
from mitmcodex.testing.proxy import Proxy, ProxyError
from mitmcodex.testing.replies import Reply

__all__ = [
    "Codex",
    "CodexTurn",
    "Exchange",
    "FakeAccount",
    "FakeBackend",
    "HandshakeRefused",
    "Proxy",
    "ProxyError",
    "Received",
    "Reply",
    "ScriptedClient",
    "find_codex",
]
