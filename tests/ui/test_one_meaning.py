"""A figure means the same wherever it shows, and what is left out or in doubt is said."""

import pytest

from tests.ui import samples
from tests.ui.screen import cells, chart, labels, press, row, selected

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect


def test_the_memory_chart_and_the_tree_agree_and_any_part_of_the_chart_selects(open_page):
    profile = samples.decoder()
    profile.df.loc[:1, "cpu_at_peak_bytes"] += 9 * samples.MIB
    page = open_page(profile)
    press(page, "Memory")
    model = cells(page, "model")
    assert (model["Self at peak"], model["At peak"]) == ("9.00 MiB", "69.0 MiB")
    page.get_by_role("tab", name="Peak over time").click()
    chart(page, "tensor memory")
    for text, path in (("self 9.00 MiB, total 69.0", "model"), ("Peak", "model.head")):
        page.locator(".annotation .line", has_text=text).click(force=True)
        expect(selected(page)).to_have_attribute("data-path", path)
        page.wait_for_function(
            "([charts, plot]) => Math.abs(charts.clientWidth - plot.layout.width) < 1",
            arg=[page.query_selector(f".nbprof-{name}") for name in ("charts", "plot")],
        )
    # A redraw between the hover and the click would lose the point.
    page.wait_for_function("document.querySelector('.nbprof-plot').data[0].selectedpoints == '2'")
    # The level from 1 to 28 ms of 70 is the embedding's, also where the next corner is nearer.
    area = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 0.33 * area["width"], area["y"] + 0.9 * area["height"], steps=3)
    expect(page.locator(".hovertext")).to_contain_text("30.0 MiB")
    page.mouse.down()
    page.mouse.up()
    expect(selected(page)).to_have_attribute("data-path", "model.embed")


def test_by_class_names_the_time_outside_modules_and_why_it_has_no_rows(open_page):
    page = open_page(samples.decoder())
    press(page, "By class")
    expect(page.locator(".nbprof-outside")).to_have_text(
        "Outside any module: AdamW.step 15.0 ms (19%)the cell's own code 1.00 ms (1.2%)"
    )
    step = samples.node("SGD.step", "SGD", kind="optimizer", fwd=3)
    page = open_page(samples.profile_of(samples.table(step), source="trace"))
    press(page, "By class")
    expect(page.get_by_role("treegrid")).to_contain_text("This trace has no module events")


def test_a_filter_gives_the_figures_of_what_it_matches_and_the_menu_counts_lines(open_page):
    page = open_page(samples.decoder(layers=32, slow=17))
    press(page, "Choose rows to download")
    on_screen = page.get_by_role("menuitem", name="Rows on screen")
    expect(on_screen).to_have_text(f"Rows on screen ({len(labels(page))}, unfolded to 166)")
    for query, path, total in (
        ("17", "model.layers.17", "20.0 ms"),
        ("layers.12.mlp", "model.layers.12.mlp", "6.00 ms"),
        ("mlp", "model.layers.0.mlp", "202 ms"),
    ):
        page.get_by_role("searchbox").fill(query)
        assert cells(page, path)["Total"] == total
    press(page, "CUDA")
    press(page, "Choose rows to download")
    expect(on_screen).to_have_text("Rows on screen (0)")
    expect(on_screen).to_be_disabled()


@pytest.mark.parametrize(
    ("slowdown", "deviation", "badge"), [(2, None, ""), (4, None, "2.5× median"), (4, 20.0, "")]
)
def test_noise_makes_no_red_outlier(open_page, slowdown, deviation, badge):
    profile = samples.decoder(layers=6, slowdown=slowdown)
    if deviation:
        profile.df["cpu_ms_std"] = deviation
    page = open_page(profile)
    expect(row(page, "model.layers.2").locator(".nbprof-name")).to_have_text(f"2{badge}")
    assert page.locator(".nbprof-alert").count() == 0


def test_a_fused_row_does_not_read_as_free(open_page):
    fused = samples.node("act", "GELU", kind="fused")
    profile = samples.profile_of(samples.table(samples.node("net", "Net", fused, fwd=2)))
    shown = cells(open_page(profile), "net.act")
    assert [shown[key] for key in ("Calls", "Total", "Self", "CPU time")] == ["1", "–", "–", ""]
    assert str(profile).splitlines()[-1].split()[-4:] == ["1", "–", "–", "–"]
