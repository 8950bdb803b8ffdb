import importlib.util
import shutil

import pytest


class Chromium:
    @staticmethod
    def unavailable():
        if not importlib.util.find_spec("playwright"):
            return "needs the extra test-web"
        return None if shutil.which("chromium") else "needs Chromium"


@pytest.fixture(scope="module")
def browser(need):
    need(Chromium)
    from support.chromium import chromium

    with chromium() as made:
        yield made


@pytest.fixture
def visit(browser):
    """Opens a signed-in page. No page may log an error, break the content policy or ask another host."""
    contexts, problems = [], []

    def visit(client, address="", **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(60_000)
        page, link = context.new_page(), client.web_link()
        origin = link.partition("/login")[0]
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on(
            "console",
            lambda m: m.type == "error" and "Failed to load" not in m.text and problems.append(m.text),
        )
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(link + address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []
