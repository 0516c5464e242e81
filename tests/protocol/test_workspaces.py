import json

import pytest

from mitmcodex.protocol.items import Item
from mitmcodex.protocol.request import Request
from mitmcodex.protocol.workspaces import project_of


def request_from(*folders, workspaces=None):
    items = [
        Item.message("user", f"<environment_context>\n<cwd>{each}</cwd>\n</environment_context>") for each in folders
    ]
    return Request(headers={"x-codex-turn-metadata": json.dumps({"workspaces": workspaces})}, items=tuple(items))


@pytest.mark.parametrize(
    "remote",
    [
        "https://example.com/acme/shop.git",
        "https://me:hunter2@Example.com:8443/acme/shop/",
        "https://example.com/acme/shop?token=hunter2",
        "git@example.com:acme/shop.git",
        "ssh://git@example.com:22/acme/shop",
    ],
)
def test_worktrees_and_clones_of_a_repository_are_one_project(remote):
    remotes = {"associated_remote_urls": {"mirror": "https://example.org/other", "origin": remote}}
    assert project_of(request_from("/tree/2/src", workspaces={"/tree/2": remotes})) == "example.com/acme/shop"


@pytest.mark.parametrize("remote", [None, "/srv/shop.git", "../shop", "file:///srv/shop", "C:\\repos\\shop"])
def test_without_a_hosted_remote_the_project_is_the_root_around_the_folder(remote):
    workspaces = {"/shop-old": {}, "/shop": {"associated_remote_urls": {"origin": remote}}}
    assert project_of(request_from("/shop/src", workspaces=workspaces)) == "/shop"


def test_outside_a_repository_the_project_is_the_latest_folder():
    assert project_of(request_from("/notes", "/drafts")) == "/drafts"
    assert project_of(request_from()) == ""
