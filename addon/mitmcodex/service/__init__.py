"""The proxy that is always on: `mitmcodex on`, `off` and `status`.

A service manager starts the keeper, and the keeper starts the proxy. The commands talk to the keeper alone.
"""

import click

from mitmcodex.protocol.text import printable


class ServiceError(click.ClickException):
    """The message names the cause and the way out."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))
