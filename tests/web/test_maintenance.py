import pytest

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.xdist_group("browser")


def test_the_reasons_of_a_drain_and_a_window_are_shown_as_text(fresh, visit):
    fresh.serve()
    [name] = fresh.client.drain("*", reason="<img src=x> fan")
    fresh.client.maintain(name, start="3d", duration="4h", reason="<b>kernel</b>")
    for address in ("#/nodes", f"#/nodes/{name}"):
        page = visit(fresh.client, address)
        expect(page.locator("main")).to_contain_text("<img src=x> fan")
        expect(page.locator("main")).to_contain_text("<b>kernel</b>")
