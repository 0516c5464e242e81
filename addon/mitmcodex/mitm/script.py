"""The addons that make up mitmcodex, in the order that their hooks run."""

from mitmcodex.mitm.addon import Codex, GivenValues
from mitmcodex.mitm.inspection import Inspection
from mitmcodex.mitm.internals.full_disk import FullDisk
from mitmcodex.mitm.live_checks import LiveChecks
from mitmcodex.mitm.playback import PlaybackAddon
from mitmcodex.mitm.plugin_options import PluginOptions
from mitmcodex.mitm.serve.admission import Admission
from mitmcodex.mitm.serve.resend import Resend
from mitmcodex.mitm.services import Services
from mitmcodex.mitm.ui.log import Report

_services = Services()
addons = [
    Codex(_services),
    PluginOptions(_services),
    PlaybackAddon(_services),
    Admission(_services),
    Resend(_services),
    Report(_services),
    LiveChecks(_services),
    Inspection(_services),
    FullDisk(),
    GivenValues(),
]
