"""Content views, commands, and the bound on what the UIs keep."""

from mitmcodex.mitm.commands import Commands
from mitmcodex.mitm.retention import Retention
from mitmcodex.mitm.services import Services
from mitmcodex.mitm.views import Views


class Inspection:
    name = "codex-inspection"

    def __init__(self, services: Services) -> None:
        self.addons = [Views(), Commands(services), Retention()]
