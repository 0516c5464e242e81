"""Ask a policy server or a judge over HTTP."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import httpx

from mitmcodex.plugins.api import PluginError
from mitmcodex.protocol import jsontext
from mitmcodex.protocol.headers import JSON


class Remote:
    """A JSON client whose errors quote neither the URL nor the reply, since either may hold a secret."""

    def __init__(self, described: str, headers: Mapping[str, str]) -> None:
        self._described = described
        # Inherited proxy variables may point at this very proxy. The time limit is the plugin's own.
        self._client = httpx.AsyncClient(headers={**JSON, **headers}, trust_env=False, timeout=None)

    async def post(self, url: httpx.URL, document: object) -> dict[str, Any]:
        body, who = jsontext.dumps(document), f"{self._described} at {url.netloc.decode()}"
        try:
            try:
                response = await self._client.post(url, content=body)
            except (httpx.RemoteProtocolError, httpx.ReadError):  # it closed a connection that was idle
                response = await self._client.post(url, content=body)
        except httpx.HTTPError as error:
            fault = f"{who} cannot be reached ({type(error).__name__})"
            raise PluginError(fault, rule=fault) from None
        if response.status_code != 200:
            fault = f"{who} answered {response.status_code}"
            raise PluginError(fault, rule=fault)
        return jsontext.peek(response.content)

    async def aclose(self) -> None:
        await self._client.aclose()


def http_url(setting: str, text: str, example: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip().rstrip("/"))
        if url.scheme in ("http", "https") and url.host:
            return url
    raise PluginError(f"{setting} is not an http:// or https:// URL. Give one such as {example}.")


def bearer_from(variable: str | None, setting: str) -> dict[str, str]:
    """Make an authorization header from an environment variable, which keeps the key out of the config."""
    if variable is None:
        return {}
    key = os.environ.get(variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        raise PluginError(f"{setting} must name an environment variable that holds the key, and that one holds none.")
    return {"authorization": f"Bearer {key}"}
