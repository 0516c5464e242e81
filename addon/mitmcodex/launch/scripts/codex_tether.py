"""The second script of the proxy that `mitmcodex run` starts."""

from mitmcodex.mitm import script

if script.addons:  # else its check has failed
    from mitmcodex.mitm.tether import Tether

    addons = [Tether(script.addons[0])]
