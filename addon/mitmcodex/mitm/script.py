"""The addons that make up mitmcodex, in the order that their hooks run."""

from mitmcodex.mitm.addon import Codex, GivenValues
from mitmcodex.mitm.admission import Admission
from mitmcodex.mitm.report import Report
from mitmcodex.mitm.resend import Resend
from mitmcodex.mitm.services import Services

_services = Services()
addons = [
    Codex(_services),
    Admission(_services),
    Resend(_services),
    Report(_services),
    GivenValues(),
]
