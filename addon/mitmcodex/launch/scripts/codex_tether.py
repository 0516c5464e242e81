"""The second script of the proxy that `mitmcodex run` starts."""

from mitmcodex.mitm.tether import Tether

addons = [Tether()]
