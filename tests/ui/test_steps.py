"""Steps in the header, the chart and the tree."""

import io
import re

import pandas as pd
import pytest
import torch
from torch import nn
from torch.profiler import record_function

import nbprof
from tests.support.loops import Loops
from tests.support.models import Does, mlp
from tests.support.traces import ENGINE, Builder
from tests.ui.screen import cells, chart, download, press, row


def header(profile):
    return " ".join(str(profile).partition("Module")[0].replace("·", "").split())


def test_the_header_sums_up_the_steps_with_the_prompt_apart(fake_clock):
    model = Does(lambda _, x: fake_clock.spend(10 * len(x)))
    with nbprof.profile() as p:
        for step, length in enumerate([38, 1, 1, 1, 1]):
            with record_function("decode" if step else "prefill"):
                model(torch.ones(length))
    assert "5 steps first 380 ms median 10.0 ms p95 10.0 ms 100 steps/s" in header(p)
    assert "prefill [span 380 ms]" in str(p) and "decode [span 40.0 ms]" in str(p)
    assert "section decode" in header(p.select(section="decode"))
    assert "first" not in header(p.select(section="decode"))


def test_the_cuda_view_gives_all_that_was_launched_in_a_section(tmp_path):
    trace = Builder()
    trace.span("user_annotation", "## forward ##", 0, 100)
    trace.op("aten::mm", 10, 20, seq=1)
    trace.kernel(15, 20, 1000)
    trace.span("user_annotation", "## backward ##", 200, 300)
    trace.kernel(205, 1100, 90)
    trace.node("MmBackward0", 250, 100, seq=1)
    trace.kernel(260, 1200, 3000, tid=ENGINE)
    p = trace.load(tmp_path)
    assert p.df.set_index("path").cuda_ms["## backward ##"] == pytest.approx(0.09)
    assert "## backward ## [span 3.09 ms]" in p.to_text(view="cuda")
    assert "## backward ## [span 300 µs]" in p.to_text(view="cpu")
    assert "## forward ## [span" not in p.to_text(view="cuda")


def test_the_header_has_one_overhead_with_the_pauses_in_it(fake_clock, monkeypatch):
    add = nbprof.attribution.totals.Totals.add
    monkeypatch.setattr(
        "nbprof.attribution.totals.Totals.add", lambda *args: fake_clock.spend(600) or add(*args)
    )
    model = Loops(fake_clock).model(150)
    p = nbprof.measure(lambda: [model(1) for _ in range(10)], repeat=2, progress=False)
    # One pause falls in the code's 1,500 ms. The last flush comes after its end.
    assert re.findall(r"overhead[^\d.]*(\d+)%", str(p)) == ["40"]
    assert "--steps ::10" in str(p)


def test_the_chart_stacks_each_steps_phases(fake_clock):
    with nbprof.profile(steps=slice(0, 2)) as p:
        Loops(fake_clock).training()
    bars = {trace.name: trace.y for trace in p.plot("steps").data if trace.type == "bar"}
    assert {name: round(times[1]) for name, times in bars.items() if name != "only timed"} == {
        "data": 1,
        "forward": 10,
        "optimizer": 3,
        "other": 2,
    }
    assert round(bars["only timed"][2]) == 216
    assert p.plot("steps", limit=2).data[0].x == (0, 2)


@pytest.mark.browser
def test_chosen_steps_show_in_the_tree_as_select_gives_them(open_page):
    from playwright.sync_api import expect

    model, kept = nn.Sequential(mlp(32), mlp(32)), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with nbprof.profile(ops=True) as p:
        for size in (4, 8, 64, 16, 2):
            with record_function("forward"):
                kept.append(model(torch.ones(size, 32)))
            kept[-1].sum().backward()
            optimizer.step()
    page = open_page(p)
    page.get_by_role("tab", name="Steps").click()
    assert {"forward", "backward", "live"} <= {t.get("name") for t in chart(page, "by step")}

    def point_at(step):
        page.locator(".nbprof-plot").scroll_into_view_if_needed()
        bar = page.locator(".barlayer .trace").first.locator(".point").nth(step).bounding_box()
        page.mouse.move(bar["x"] + bar["width"] / 2, bar["y"] + bar["height"] / 2, steps=4)

    def assert_shows(label, part):
        expect(page.get_by_role("button", name=label)).to_be_visible()
        shown = pd.read_csv(io.StringIO(download(page, page))).set_index("path")
        figures = list(nbprof.model.schema.METRICS)
        wanted = part.df.set_index("path")[figures]
        pd.testing.assert_frame_equal(shown[figures], wanted, check_dtype=False)

    point_at(1)
    page.mouse.down()
    point_at(3)
    page.mouse.up()
    assert_shows("Steps 1 to 3", part := p.select(steps=slice(1, 4)))
    span = nbprof.units.format_ms(part.details.set_index("path").span_ms["forward"])
    expect(row(page, "forward")).to_contain_text(f"span {span}")
    point_at(2)
    expect(page.locator(".hoverlayer")).to_contain_text("Step 2")
    page.mouse.down()
    page.mouse.up()
    assert_shows("Step 2", p.select(steps=2))

    press(page, "By class")
    linear = page.get_by_role("row").filter(has_text="Linear")
    expect(linear).to_contain_text(
        nbprof.units.format_ms(p.select(steps=2).by_type().set_index("type").cpu_ms["Linear"])
    )
    press(page, "By class")
    press(page, "Reset")
    assert cells(page, "model")["Calls"] == "5"
