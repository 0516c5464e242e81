"""The second script of the proxy that `mitmcodex run` starts."""

from mitmcodex.mitm import script
from mitmcodex.mitm.addon import CodexAddon
from mitmcodex.mitm.tether import Tether

addons = [Tether(addon) for addon in script.addons if isinstance(addon, CodexAddon)]
