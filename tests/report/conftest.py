"""The report in Chromium. A test that visits it also fails on a script error, a breach of its policy, or a request."""

import pytest

from tests.support.screens import browser_page
from tests.usage.written import run


@pytest.fixture(scope="module")
def tab():
    with browser_page() as page:
        yield page


@pytest.fixture
def visit(tab, tmp_path):
    """visit(*arguments_of_report) opens the page."""
    troubles = []
    listeners = {
        "pageerror": lambda error: troubles.append(error),
        "console": lambda message: troubles.append(message.text),
        "request": lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(*arguments, link="", width=1280, status=0):
        run("report", *arguments, "-o", tmp_path / "page.html", status=status)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto("about:blank")
        tab.goto((tmp_path / "page.html").as_uri() + link)
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert troubles == []
