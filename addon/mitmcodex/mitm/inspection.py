"""Content views, commands, and the bound on what the UIs keep."""

from mitmcodex.mitm.services import Services
from mitmcodex.mitm.ui.commands import Commands
from mitmcodex.mitm.ui.retention import Retention
from mitmcodex.mitm.ui.views import Views


class Inspection:
    name = "codex-inspection"

    def __init__(self, services: Services) -> None:
        self.addons = [Views(), Commands(services), Retention()]
