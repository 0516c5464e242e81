"""The settings of a request that its prompt cache depends on. `diff` and `usage` both go by these."""

from typing import NamedTuple

from mitmcodex.conversation.prices import tier_name
from mitmcodex.protocol.jsontext import as_object, as_text
from mitmcodex.protocol.request import Request

CACHE_STEP = 1024
"""The cache counts in steps of up to this many tokens, by model, so a loss up to this may be rounding."""


class CacheSettings(NamedTuple):
    """Each is named for the field that it comes from. A change in one can lose the whole cache."""

    model: str = ""
    prompt_cache_key: str = ""
    service_tier: str = ""
    reasoning: str = ""
    """The effort."""
    text: str = ""
    """The verbosity."""

    @classmethod
    def of(cls, request: Request) -> "CacheSettings":
        return cls(
            request.model,
            as_text(request.get("prompt_cache_key")),
            tier_name(request.get("service_tier")),
            as_text(as_object(request.get("reasoning")).get("effort")),
            as_text(as_object(request.get("text")).get("verbosity")),
        )

    def first_change(self, after: "CacheSettings") -> str:
        """Return the first field whose setting differs, or ""."""
        return next((name for name, old, new in zip(self._fields, self, after, strict=True) if old != new), "")
