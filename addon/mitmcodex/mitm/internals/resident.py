"""The one addon that lives outside the script, so that unloading the script cannot open the proxy up.

mitmproxy drops a script's addons when its file has an error or is missing for a moment, and then relays everything
unread. And it has begun to listen, by default on every interface, before it loads any script.
"""

import logging
from collections.abc import Sequence

import attrs
from mitmproxy import connection, ctx
from mitmproxy.addonmanager import Loader

from mitmcodex.channel import HOST
from mitmcodex.mitm.internals import builtin, hooks
from mitmcodex.protocol.addresses import is_loopback

logger = logging.getLogger(__name__)
_server_log = logging.getLogger("mitmproxy.proxy.mode_servers")


@attrs.define(eq=False)
class Resident:
    name: str = "codex-resident"
    addons: Sequence[object] = ()
    """The script's addons while the script is unloaded. mitmproxy runs their hooks as those of any nested addon."""
    is_moving: bool = False
    """True from the script's first load until the listeners are on loopback."""

    async def running(self) -> None:
        """Move each listener for which the user named no host to loopback."""
        if not self.is_moving:
            return
        ctx.options.update(listen_host=HOST)
        servers = [server for server in ctx.master.addons.get("proxyserver").servers if server.listen_addrs]
        for server in [server for server in servers if not server.mode.custom_listen_host]:
            await server.stop()
            try:
                await server.start()
            except OSError as error:
                logger.error(str(error))
        _server_log.removeFilter(_is_not_about_every_interface)
        self.is_moving = False

    def client_connected(self, client: connection.Client) -> None:
        if self.is_moving and not is_loopback(client.peername[0]):
            client.error = "mitmcodex listens on loopback."


@attrs.define(eq=False)
class Anchor:
    """An addon of the script that installs the `Resident`, and hands it the others when they are unloaded."""

    script_addons: Sequence[object]
    name: str = "codex-anchor"
    _resident: Resident = attrs.field(factory=Resident)

    def load(self, loader: Loader) -> None:
        manager, proxy, resident = ctx.master.addons, ctx.master.addons.get("proxyserver"), self._resident
        resident.addons = ()
        hooks.listeners.forget()
        if resident not in manager.chain:
            manager.chain.insert(manager.chain.index(manager.get("scriptloader")), resident)
            has_unnamed_host = not all(server.mode.listen_host(ctx.options.listen_host) for server in proxy.servers)
            if has_unnamed_host and not proxy.is_running:
                resident.is_moving = True
                _server_log.addFilter(_is_not_about_every_interface)

    def done(self) -> None:
        if not builtin.is_exiting():
            self._resident.addons = self.script_addons
            hooks.listeners.forget()


def _is_not_about_every_interface(record: logging.LogRecord) -> bool:
    return not any(wildcard in record.getMessage() for wildcard in ("at *:", "at 0.0.0.0:", "at [::]:"))
