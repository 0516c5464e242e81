"""Become the service's proxy. Its settings come on standard input, since other users can read a command line."""

import os
import runpy
import sys

import msgspec

from mitmcodex.captures import history
from mitmcodex.channel import HOST
from mitmcodex.launch import set_options
from mitmcodex.launch.gateways import BaseUrls
from mitmcodex.launch.tools import TETHER, with_addon
from mitmcodex.service.beside import IS_SERVICE
from mitmcodex.service.settings import Settings


def main() -> None:
    settings = msgspec.json.decode(sys.stdin.buffer.read(), type=Settings)
    gateways = BaseUrls(settings.gateway, settings.side_gateway, sdk=settings.gateway)
    os.environ.update({**gateways.variables, history.WANTED: "1", IS_SERVICE: "1"})
    command = with_addon("mitmdump")
    launcher, *arguments = command[command.index("-m") + 1 :]
    arguments += set_options.as_arguments(settings.options)
    arguments += ["-s", str(TETHER), "--set=rfile"]
    arguments += [f"--mode=regular@{HOST}:{port}" for port in (settings.port, settings.port + 1)]
    sys.argv = [launcher, *arguments]
    runpy.run_module(launcher, run_name="__main__")


if __name__ == "__main__":
    main()
