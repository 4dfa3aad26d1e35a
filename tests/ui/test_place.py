"""The explorer keeps the user's place: the row found, the sort, the ranking and the focus."""

import pytest

from tests.ui import samples
from tests.ui.screen import chart, choose, labels, paths, press, row, selected, sort_by

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect


def test_a_filters_matches_outlast_a_depth_and_the_row_found_outlasts_the_filter(open_page):
    page = open_page(samples.decoder(layers=40))
    box, found = page.get_by_role("searchbox"), "model.layers.37.attn.proj"
    box.fill("37.attn.proj")
    for depth in ("Depth 1", "Hot path"):
        choose(page, "Depth", depth)
        assert paths(page)[-1] == found
    row(page, found).click()
    for query in ("proj", ""):
        box.fill(query)
    expect(selected(page)).to_have_attribute("data-path", found)
    expect(selected(page)).to_be_in_viewport()


def test_the_sort_and_the_focus_outlast_other_views(open_page):
    page = open_page(samples.decoder())
    sort_by(page, "Self")
    before = labels(page)
    for name in ("CUDA", "CPU", "By class", "By class", "Memory"):
        press(page, name)
    expect(page.locator("[aria-sort=descending]")).to_have_text("Self at peak")
    press(page, "CPU")
    assert labels(page) == before

    press(page, "By class")
    page.get_by_role("row").filter(has_text="Attention").click()
    details = page.get_by_role("region", name="Details")
    details.get_by_role("button", name="model.layers.1.attn").press("Enter")
    page.keyboard.press("ArrowUp")
    expect(selected(page)).to_have_attribute("data-path", "model.layers.1")
    details.get_by_role("button", name="Close").press("Enter")
    expect(page.get_by_role("treegrid")).to_be_focused()


def test_a_click_in_a_chart_keeps_the_ranking_and_releases_fold(open_page):
    page = open_page(samples.decoder(layers=20))
    fold = page.get_by_role("button", name="Fold repeats")
    expect(fold).to_have_attribute("aria-pressed", "true")
    page.get_by_role("tab", name="Top rows").click()
    ranking = chart(page, "Self CPU time in (cell)")[0]["customdata"]
    page.locator(".nbprof-plot .point").first.click(force=True)
    expect(selected(page)).to_have_attribute("data-path", "model.layers.2.mlp.fc")
    expect(fold).to_have_attribute("aria-pressed", "false")
    page.wait_for_function("document.querySelector('.nbprof-plot').data[0].selectedpoints")
    assert chart(page, "Self CPU time in (cell)")[0]["customdata"] == ranking

    page.get_by_role("tab", name="Icicle").click()
    chart(page, "CPU time of model.layers.2.mlp")
    press(page, "Reset")
    chart(page, "CPU time of (cell)")
