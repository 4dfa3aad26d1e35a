"""Every interaction, in the exported page, which runs the same code as the widget."""

import io
import math
import re

import numpy as np
import pandas as pd
import pytest

import nbprof
from nbprof.formats.csv.write import write_csv
from nbprof.model.summary import Failure
from nbprof.ui import assets
from nbprof.ui.view_model import format_value
from nbprof.units import format_interval
from tests.support.synthetic import NET, make_profile, noisy_runs
from tests.ui import samples
from tests.ui.screen import (
    cells,
    chart,
    choose,
    download,
    labels,
    paths,
    press,
    row,
    selected,
    sort_by,
)

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect


def test_rows_open_along_the_hot_path_then_by_hand_and_by_depth(open_page):
    profile = samples.decoder()
    page = open_page(profile)
    assert paths(page) == profile.widget().df.path.tolist()
    row(page, "model.layers.0").get_by_role("button", name="Expand").click()
    expect(row(page, "model.layers.0")).to_have_attribute("aria-expanded", "true")
    assert "model.layers.0.attn" in paths(page)
    row(page, "model").get_by_role("button", name="Collapse").click()
    assert paths(page) == ["(cell)", "model", "AdamW.step"]
    choose(page, "Depth", "Depth 2")
    assert paths(page) == profile.df.path[profile.df.depth <= 2].tolist()
    choose(page, "Depth", "All levels")
    assert paths(page) == profile.df.path.tolist()

    forward, backward = (
        row(page, "model.head").locator(f".nbprof-{part}").bounding_box()["width"]
        for part in ("forward", "backward")
    )
    assert backward / forward == pytest.approx(2, rel=0.05)
    for heading in page.get_by_role("columnheader").all():
        assert len(heading.get_attribute("title")) > 20


def test_views_and_phases_change_the_figures(open_page):
    page = open_page(samples.decoder(notes=["Threads overlapped."]))
    explorer = page.locator(".nbprof-live")
    expect(explorer).to_contain_text("Threads overlapped.")
    expect(explorer).not_to_contain_text(samples.NO_GPU)
    choose(page, "Phase", "Backward")
    attention = cells(page, "model.layers.2.attn")
    assert (attention["Total"], attention["Self"]) == ("2.00 ms", "0")
    choose(page, "Phase", "Forward")
    assert cells(page, "model.layers.2.attn")["Self"] == "1.00 ms"

    press(page, "CUDA")
    expect(explorer).to_contain_text(samples.NO_GPU)
    expect(page.get_by_role("treegrid")).to_be_hidden()

    press(page, "Memory")
    embed = cells(page, "model.embed")
    assert (embed["At peak"], embed["Held"]) == ("30.0 MiB", "15.0 MiB")
    expect(page.locator(".nbprof-budget")).to_have_text(
        "Peak60.0 MiBParameters8.00 MiBGradients8.00 MiBOptimizer state–Activations30.0 MiB"
    )
    choose(page, "Figure in the bars", "Held")
    assert chart(page, "CPU memory held")[0]["values"][0] == 30 * samples.MIB


def test_sorting_orders_siblings_and_keeps_missing_values_last(open_page):
    df = samples.decoder_table(layers=12, gpu=True)
    df.loc[df.path == "model.embed", "cuda_self_ms"] = math.nan
    page = open_page(samples.profile_of(df))
    choose(page, "Depth", "Depth 2")
    assert cells(page, "model.embed")["Self"] == "–"
    sort_by(page, "Self")
    assert labels(page)[2:5] == ["head", "layers", "embed"]
    sort_by(page, "Self")
    assert labels(page)[2:5] == ["layers", "head", "embed"]
    press(page, "CPU")
    assert labels(page)[2:5] == ["layers", "embed", "head"]
    sort_by(page, "Self")
    assert labels(page)[2:5] == ["embed", "layers", "head"]
    sort_by(page, "Class")
    assert labels(page) == ["(cell)", "AdamW.step", "model", "embed", "head", "layers"]
    choose(page, "Depth", "Depth 3")
    sort_by(page, "Module")
    assert labels(page)[-12:] == [str(n) for n in range(12)]


def test_a_filter_keeps_ancestors_and_clearing_it_restores_the_tree(open_page):
    page = open_page(samples.decoder(layers=2))
    before = paths(page)
    box = page.get_by_role("searchbox")
    box.fill("gelu")
    assert labels(page) == ["(cell)", "model", "layers", "0", "mlp", "act", "1", "mlp", "act"]
    box.fill("1.attn")
    row(page, "model.layers.1.attn").get_by_role("button", name="Expand").click()
    assert labels(page) == ["(cell)", "model", "layers", "1", "attn", "proj"]
    box.fill("[(*")
    expect(page.get_by_role("treegrid")).to_contain_text("No name or class matches")
    box.fill("")
    assert paths(page) == before


def test_the_keyboard_walks_the_tree(open_page):
    page = open_page(samples.decoder())
    page.get_by_role("treegrid").focus()
    walk = [
        ("ArrowDown", "(cell)"),
        ("ArrowRight", "model"),
        ("End", "AdamW.step"),
        ("ArrowUp", "model.head"),
        ("ArrowUp", "model.layers.3"),
        ("ArrowRight", "model.layers.3"),
        ("ArrowRight", "model.layers.3.attn"),
        ("ArrowLeft", "model.layers.3"),
        ("ArrowLeft", "model.layers.3"),
        ("ArrowDown", "model.head"),
        ("Home", "(cell)"),
        ("Enter", "(cell)"),
    ]
    for key, path in walk:
        page.keyboard.press(key)
        assert selected(page).get_attribute("data-path") == path
    assert paths(page) == ["(cell)"]
    active = page.get_by_role("treegrid").get_attribute("aria-activedescendant")
    assert active == selected(page).get_attribute("id")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("columnheader").first).to_have_attribute("aria-sort", "ascending")


def test_repeats_fold_into_one_row_and_an_outlier_stands_out(open_page):
    profile = samples.decoder(layers=32, slow=17)
    profile.df["cpu_ms_std"] = 1.0
    page = open_page(profile)
    folded = cells(page, "model.layers.0")
    assert folded["Module"] == "0…31×3217: 2.0×"
    assert (folded["Total"], folded["Each"]) == ("330 ms", "10.0 ms")
    assert cells(page, "model.layers.0.mlp.fc")["Total"] == "170 ms"
    expect(row(page, "model.layers.0").locator(".nbprof-outlier")).to_have_count(1)
    assert download(page, page, "Rows on screen").count(",Layer,") == 32

    press(page, "17: 2.0×")
    expect(selected(page)).to_have_attribute("data-path", "model.layers.17")
    expect(selected(page)).to_contain_text("2.0× median")
    expect(row(page, "model.layers.16")).not_to_contain_text("median")
    press(page, "Fold repeats")
    assert "model.layers.16" not in paths(page)


def test_by_class_shows_and_exports_by_type(open_page):
    profile = samples.decoder()
    page = open_page(profile)
    press(page, "By class")
    assert labels(page) == profile.by_type().type.tolist()
    assert download(page, page) == write_csv(profile.by_type())
    attention = page.get_by_role("row").filter(has_text="Attention")
    expect(attention).to_contain_text("16.0 ms")
    attention.click()
    press(page.get_by_role("region", name="Details"), "model.layers.1.attn")
    expect(selected(page)).to_have_attribute("data-path", "model.layers.1.attn")


def test_details_describe_the_selected_row(open_page):
    page = open_page(samples.decoder(gpu=True))
    expect(page.locator(".nbprof-header")).to_contain_text("GPU busy 25%")
    details = page.get_by_role("region", name="Details")
    row(page, "model.head").click()
    for text in (
        *("Linear(bias=True)", "models/decoder.py:42", "[8, 16]float32", "[8, 32]bfloat16"),
        *("1,0003.91 KiB", "first 7.00 ms", "later 3.00 ms", "2.50 TFLOP/s", "gemm<float>×3800 µs"),
    ):
        expect(details).to_contain_text(text)
    press(page, "CPU")
    row(page, "model").click()
    expect(details.get_by_role("listitem")).to_have_text(
        ["aten::mm×39.00 ms", "aten::addmm×14.00 ms"]
    )
    press(page, "Close details")
    expect(details).to_be_hidden()


def test_findings_and_a_failure_lead_to_their_rows(open_page):
    failure = Failure("OutOfMemoryError", "Tried 2 GiB.", "model.head", out_of_memory=True)
    page = open_page(samples.decoder(waits=True, failure=failure))
    expect(page.get_by_role("alert")).to_contain_text("out of memory in model.head")
    expect(row(page, "model.head")).to_contain_text("stopped here")
    page.get_by_role("searchbox").fill("head")
    press(page, "Memory")
    page.get_by_role("button", name="A module makes the host wait").click()
    expect(page.get_by_role("button", name="CPU", exact=True, pressed=True)).to_be_visible()
    expect(selected(page)).to_have_attribute("data-path", "model.layers.0.attn.proj")
    expect(page.get_by_role("searchbox")).to_have_value("")
    press(page.get_by_role("alert"), "model.embed")
    expect(selected(page)).to_have_attribute("data-path", "model.embed")


def test_the_csv_button_gives_all_rows_or_those_on_screen(open_page):
    profile = samples.decoder()
    page = open_page(profile)
    assert download(page, page) == profile.to_csv()
    assert download(page, page, "All rows") == profile.to_csv()
    sort_by(page, "Total")
    on_screen = profile.df.set_index("path").loc[paths(page)].reset_index()
    assert download(page, page, "Rows on screen") == write_csv(on_screen)


def test_the_rows_on_screen_are_saved_with_the_columns_on_screen(open_page):
    page = open_page(samples.decoder())
    page.evaluate("addEventListener('click', ({ target }) => (window.saved ??= target.download))")
    press(page, "Memory")
    sort_by(page, "Self at peak")
    saved = pd.read_csv(io.StringIO(download(page, page, "Rows on screen")), index_col="path")
    assert saved.index.tolist() == paths(page)
    own = saved.cpu_self_at_peak_bytes[["model", "model.embed"]]
    assert own.tolist() == [0, 30 * samples.MIB]
    assert page.evaluate("saved") == "profile.csv"


@pytest.mark.parametrize("name", ["\x1f-1", "carriage\rreturn"])
def test_the_csv_matches_pythons_on_awkward_names_and_numbers(open_page, name):
    df = samples.hostile().df
    df.loc[2, "type"] = name
    df["flops"] = np.resize([1e-5, 1.5e-7, 1e15, 1e16, 1.23e22, 0.1 + 0.2, math.nan, 1e-4], len(df))
    page = open_page(samples.profile_of(df))
    assert download(page, page) == write_csv(df)


def test_numbers_are_formatted_as_in_python(open_page):
    values = [0, 0.125, 2.5, 62.5, 9.995, 99.95, 999.5, 1000, 1023, 1024, -12.25, 1e-7, 1e19]
    values += (10 ** np.random.default_rng(0).uniform(-7, 13, 300)).tolist()
    cases = [(value, unit, False) for value in values for unit in ("ms", "bytes", "calls")]
    cases += [(value, "percent", True) for value in values if value < 1e9]
    script = (
        f"cases => {{ {assets.script('format.js')}; return cases.map(c => formatValue(...c)) }}"
    )
    formatted = open_page(samples.decoder()).evaluate(script, [list(case) for case in cases])
    assert formatted == [format_value(*case, signed=signed) for *case, signed in cases]


@pytest.mark.parametrize("compare", [False, True])
def test_charts_follow_view_and_selection_and_match_plot(open_page, compare):
    result = samples.decoder(gpu=True, layers=40)
    if compare:
        result = nbprof.compare(samples.decoder(gpu=True, slow=1, layers=39), result)
    page = open_page(result)
    keys = {"icicle": ("ids", "parents", "values", "text"), "top": ("x", "customdata", "text")}
    for view, title, path in (("CUDA", "CUDA time", "(cell)"), ("CPU", "CPU time", "model.layers")):
        press(page, view)
        row(page, path).click()
        for kind, tab, word in (("top", "Top rows", "in"), ("icicle", "Icicle", "of")):
            page.get_by_role("tab", name=tab).click()
            (drawn,) = chart(page, f"{title} {word} {path}")
            figure = result.plot(kind, view=view.lower(), path=path)
            expect(page.locator(".gtitle")).to_have_text(figure.layout.title.text)
            for key in (*keys[kind], "hovertext"):
                assert drawn[key] == pytest.approx(list(figure.data[0][key])), key


def test_a_click_in_a_chart_selects_and_the_selection_is_highlighted(open_page):
    page = open_page(samples.decoder())
    page.locator(".slice", has_text="head").click()
    expect(selected(page)).to_have_attribute("data-path", "model.head")
    page.get_by_role("tab", name="Timeline").click()
    assert [trace["selectedpoints"] for trace in chart(page, "Timeline")] == [[2], [1]]
    page.get_by_role("tab", name="Peak over time").click()
    assert chart(page, "tensor memory")[0]["selectedpoints"] == [2]
    expect(page.locator(".annotation-text")).to_contain_text("Peak 60.0 MiB in model.head")
    page.get_by_role("tab", name="Top rows").click()
    chart(page, "Self CPU time")
    page.locator(".nbprof-plot .point").first.click(force=True)
    expect(selected(page)).to_have_attribute("data-path", "model.layers.2.mlp.fc")
    page.get_by_role("tab", name="Top rows").click()
    expect(page.locator(".nbprof-plot")).to_be_hidden()


@pytest.mark.parametrize("tab", ["Timeline", "Peak over time"])
def test_reset_undoes_a_zoom(open_page, tab):
    page = open_page(samples.decoder())
    page.get_by_role("tab", name=tab).click()
    chart(page, "Timeline" if tab == "Timeline" else "tensor memory")
    plot = page.locator(".nbprof-plot")
    whole = plot.evaluate("plot => plot.layout.xaxis.range[1]")
    zoom(page, 0.1, 0.3)
    assert plot.evaluate("plot => plot.layout.xaxis.range[1]") < whole / 2
    press(page, "Reset")
    page.wait_for_function(
        f"document.querySelector('.nbprof-plot').layout.xaxis.range[1] == {whole}"
    )


def test_a_zoom_makes_room_for_a_short_spans_name(open_page):
    spans = samples.decoder().timeline
    spans.loc[1, ["start_ms", "duration_ms"]] = 4.0, 0.5
    page = open_page(samples.profile_of(samples.decoder_table(), frames={"timeline": spans}))
    page.get_by_role("tab", name="Timeline").click()
    chart(page, "Timeline")
    name = page.locator(".bartext", has_text="embed")
    expect(name).to_be_hidden()
    zoom(page, 0.08, 0.14)
    expect(name).to_be_visible()
    # It began before the range.
    start = page.locator(".bartext", has_text="model").first.bounding_box()["x"]
    assert start >= page.locator(".nsewdrag").bounding_box()["x"]
    page.locator(".nsewdrag").dblclick(force=True)
    expect(name).to_be_hidden()


def zoom(page, start, end):
    """Drag between these shares of the chart's width."""
    area = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + start * area["width"], area["y"] + area["height"] / 2)
    page.mouse.down()
    page.mouse.move(area["x"] + end * area["width"], area["y"] + area["height"] / 2, steps=3)
    page.mouse.up()
    page.wait_for_function("document.querySelector('.nbprof-plot').layout.xaxis.range[0] > 0")


def test_a_comparison_has_diverging_bars(open_page):
    comparison = nbprof.compare(samples.decoder(), samples.decoder(slow=1, layers=5))
    page = open_page(comparison)
    slower = row(page, "model.layers.1").locator(".nbprof-worse").bounding_box()
    faster = row(page, "model.layers.2").locator(".nbprof-better").bounding_box()
    assert faster["x"] + faster["width"] == pytest.approx(slower["x"], abs=1)
    assert faster["width"] == pytest.approx(slower["width"], abs=1)
    added = cells(page, "model.layers.4")
    assert (added["Before"], added["Change"], added["Status"]) == ("–", "+10.0 ms", "added")
    assert download(page, page) == comparison.to_csv()
    row(page, "model.layers.2").click()
    expect(page.get_by_role("region")).to_contain_text("20.0 ms → 10.0 ms (-50%)")
    press(page, "By class")
    expect(page.get_by_role("row").filter(has_text="Attention")).to_contain_text("+4.00 ms+25%")


def test_a_comparison_draws_each_interval_as_the_text_gives_it(open_page):
    after = NET | {"net/stem": 12.0, "net/head": 50.0, "net/blocks/3/fc": 1.0}
    change = nbprof.compare(
        noisy_runs(NET, 0), noisy_runs(after, 1, columns={"type": {"net/head": "Conv1d"}})
    )
    page, df = open_page(change), change.df.set_index("path")
    assert "net.blocks.3.fc" in paths(page)
    for path in paths(page):
        ends = df.loc[path, ["ratio_low", "ratio_high"]]
        assert cells(page, path)["Interval"] == format_interval(*ends)
    assert cells(page, "net.head")["Class"] == "Linear → Conv1d"

    stem = df.loc["net.stem"]
    bar, whisker = (
        row(page, "net.stem").locator(f".nbprof-{name}").bounding_box()
        for name in ("worse", "whisker")
    )
    pixels = bar["width"] / stem.cpu_ms_delta * stem.cpu_ms_before
    assert whisker["x"] - bar["x"] == pytest.approx(pixels * (stem.ratio_low - 1), abs=1)
    assert whisker["width"] == pytest.approx(pixels * (stem.ratio_high - stem.ratio_low), abs=1)


def test_a_comparison_lists_the_operators_that_changed(open_page):
    after = samples.decoder()
    after.ops.loc[0, ["op", "cpu_self_ms"]] = "aten::linear", 1.0
    page = open_page(nbprof.compare(samples.decoder(), after))
    row(page, "model.head").click()
    listed = page.get_by_role("region").get_by_role("listitem")
    expect(listed).to_have_text(["aten::addmm-1×-4.00 ms", "aten::linear+1×+1.00 ms"])


def test_a_partial_comparison_leads_with_its_banner_and_has_no_bars(open_page):
    crashed = samples.decoder(layers=1, failure=Failure("ValueError", "Bad.", "model.head"))
    page = open_page(nbprof.compare(samples.decoder(), crashed))
    expect(page.locator(".nbprof-screen > *").first).to_contain_text("Partial profile (after)")
    assert "%" not in page.locator(".nbprof-header").text_content()
    assert page.locator(".nbprof-track").count() == 0
    static = open_page(nbprof.compare(samples.decoder(), crashed), java_script_enabled=False)
    expect(static.locator(".nbprof-static > div").first).to_contain_text("Partial profile")


def test_a_folded_row_shows_the_change_of_its_highest_peak(open_page):
    def peaks(first, others):
        tree = {"net": 1.0} | {f"net/{n}": 1.0 for n in range(20)}
        sizes = dict.fromkeys(tree, others) | {"net/0": first}
        return make_profile(tree, columns={"cpu_peak_bytes": sizes})

    page = open_page(nbprof.compare(peaks(100, 40), peaks(50, 50)))
    row(page, "net.0").click()
    expect(page.get_by_role("region")).to_contain_text("100 B → 50 B (-50%)")


def test_the_rank_selector_shows_each_ranks_own_table(open_page):
    page = open_page(samples.two_ranks())
    layer = row(page, "model.layers.2")
    layer.click()
    expect(page.get_by_role("region")).to_contain_text("10.0 ms on rank 0 to 30.0 ms on rank 1")
    for label, total in (("Rank 1", "30.0"), ("Rank 0", "10.0"), ("Mean of ranks", "20.0")):
        choose(page, "Rank", label)
        expect(layer.get_by_role("gridcell").nth(3)).to_have_text(f"{total} ms")
        expect(layer).to_have_attribute("aria-selected", "true")


def test_a_large_tree_draws_only_what_is_near_the_viewport(open_page):
    profile = samples.wide(3000)
    page = open_page(profile)
    choose(page, "Depth", "All levels")
    grid = page.get_by_role("treegrid")
    expect(grid).to_have_attribute("aria-rowcount", "3001")
    assert len(paths(page)) < 60
    grid.press("End")
    expect(row(page, profile.df.path.iloc[-1])).to_be_in_viewport()
    grid.evaluate("grid => grid.scrollTo(0, 22 * 1500)")
    expect(row(page, profile.df.path[1505])).to_be_in_viewport()
    assert paths(page) == profile.df.path[1496:1526].tolist()


@pytest.mark.parametrize("width", [590, 360])
def test_nothing_overflows_a_notebook_700_pixels_wide(open_page, width):
    # JupyterLab's margins take the rest, and then its sidebar.
    page = open_page(samples.decoder(layers=32, waits=True), width=width)
    row(page, "model.head").click()
    for view in ("CPU", "Memory"):
        press(page, view)
        for element in (page.locator("html"), page.get_by_role("treegrid")):
            assert element.evaluate("e => e.scrollWidth <= e.clientWidth")


def test_hostile_names_stay_text(open_page):
    page = open_page(samples.hostile())
    assert labels(page)[2:] == samples.HOSTILE
    page.locator(".nbprof-finding").click()
    expect(page.get_by_role("region")).to_contain_text(samples.HOSTILE[0])
    for tab, title in (("Top rows", "Self"), ("Timeline", "Timeline"), ("Icicle", "time of")):
        page.get_by_role("tab", name=tab).click()
        chart(page, title)
        expect(page.locator(".nbprof-plot")).to_contain_text(samples.HOSTILE[0])
    assert page.locator("img").count() == 0


def test_without_scripts_the_page_is_a_static_tree_of_text(open_page):
    page = open_page(samples.hostile(), java_script_enabled=False)
    for name in samples.HOSTILE[:6]:
        expect(page.get_by_text(name, exact=True).last).to_be_visible()
    assert page.locator("img, main script").count() == 0


def test_a_bare_table_still_works(open_page):
    df = samples.table()
    df[[key for key in df if re.search("_ms|_bytes|params|flops|calls|type", key)]] = math.nan
    for frame in (df, samples.table()):
        page = open_page(nbprof.Profile(df=frame))
        for name in ("Memory", "CUDA", "By class", "CPU", "By class"):
            press(page, name)
        assert download(page, page) == nbprof.Profile(df=frame).to_csv()
