"""The second script of the proxy that `mitmcodex run` starts."""

from mitmcodex.mitm import script

if script.addons:  # else its check has failed
    from mitmcodex.mitm.serve.admission import Admission
    from mitmcodex.mitm.tether import Tether

    addons = [Tether(script.addons[0], next(addon for addon in script.addons if isinstance(addon, Admission)))]
