"""Where Codex works: the project of a request, and the check of its workspace that comes before its first turn."""

import re
from urllib.parse import urlsplit

from yarl import URL

from mitmcodex.protocol import jsontext
from mitmcodex.protocol.items import folders_in
from mitmcodex.protocol.request import Request

ROUTE = "wham/accounts/check"
_NO_ORIGIN = re.compile(rb'("workspace_backend_origin"\s*:\s*)"NO_CONSTRAINT"')
_REMOTE = re.compile(r"(?:[\w+.-]+://)?(?:.*@)?(?P<host>[\w.-]{2,})(?::\d+/|:/?|/)(?P<path>[^?#@]+)")


def project_of(request: Request) -> str:
    """Name a request's project: its repository's remote, or else that repository's root, or else its folder, or "".

    A remote reads `github.com/owner/name`, so worktrees, clones and subfolders of one repository are one project.
    """
    newest_first = (folders_in([item]) for item in reversed(request.items) if b"<cwd>" in item.raw)
    folder = next(filter(None, newest_first), [""])[0]
    repositories = jsontext.as_object(request.turn_metadata.get("workspaces"))
    around = [root for root in repositories if _is_inside(folder, root)]
    root = max(around, key=len) if around else next(iter(repositories), "")
    remotes = jsontext.as_object(jsontext.as_object(repositories.get(root)).get("associated_remote_urls"))
    remote = remotes.get("origin") or next(iter(remotes.values()), "")
    return repository_name(jsontext.as_text(remote)) or root or folder


def repository_name(remote: str) -> str:
    """Return a git remote as `host/path`, without its scheme, login and port. A remote on the disk gives ""."""
    found = None if remote.startswith(("file:", ".", "/")) else _REMOTE.match(remote)
    return f"{found['host'].lower()}/{found['path'].strip('/').removesuffix('.git')}" if found else ""


def _is_inside(folder: str, root: str) -> bool:
    folder, root = (path.replace("\\", "/").rstrip("/") + "/" for path in (folder, root))
    return folder.startswith(root)


def listing(workspace: str) -> bytes:
    """Build the smallest reply that passes Codex's check of this workspace."""
    routing = dict.fromkeys(("workspace_backend_origin", "account_routing_override"), "NO_CONSTRAINT")
    return jsontext.dumps({"accounts": [{"id": workspace, **routing}]})


def with_origin(reply: bytes, upstream: str) -> bytes:
    """Name the origin that Codex would assume if it asked the upstream itself.

    For a workspace with none, Codex takes that of `chatgpt_base_url`, and fails every turn unless it is HTTPS.
    """
    origin = jsontext.dumps(f"https://{urlsplit(upstream).netloc}")
    return _NO_ORIGIN.sub(lambda match: match[1] + origin, reply)


def origins_in(reply: bytes) -> set[str]:
    """Return the workspaces' origins in a reply. Codex sends its turns to its own, which may be a regional one."""
    accounts = map(jsontext.as_object, jsontext.as_list(jsontext.peek(reply).get("accounts")))
    return {origin_of(jsontext.as_text(account.get("workspace_backend_origin"))) for account in accounts} - {""}


def routing_of(reply: bytes, workspace: str) -> str:
    """Return the routing override that Codex would send as this workspace, or "" for none."""
    accounts = map(jsontext.as_object, jsontext.as_list(jsontext.peek(reply).get("accounts")))
    overrides = (
        jsontext.as_text(entry.get("account_routing_override")) for entry in accounts if entry.get("id") == workspace
    )
    return constraint(next(overrides, ""))


def constraint(region: str) -> str:
    """Return the region's name if it names one and can go in a header, or else ""."""
    return region if re.fullmatch(r"[\w-]+", region, re.ASCII) and region.lower() != "no_constraint" else ""


def origin_of(url: str) -> str:
    """Return the URL's origin in a normal form, or "" for what is not a URL."""
    try:
        return str(URL(url).origin()).removesuffix(".")
    except ValueError:
        return ""
