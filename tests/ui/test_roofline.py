"""The roofline's chart, listing and details."""

import pytest

import nbprof
from tests.support.shaped_trace import BANDWIDTH, PEAK, layers_with_shapes
from tests.ui.screen import chart, row

LIMITS = {"peak_flops": PEAK, "bandwidth": BANDWIDTH}


@pytest.fixture
def p(tmp_path):
    return layers_with_shapes().load(tmp_path)


def test_each_point_is_as_far_under_the_roof_as_its_efficiency(p):
    roof, *traces = p.plot("roofline", **LIMITS).data
    assert (roof.x[1], roof.y[1]) == (PEAK / BANDWIDTH, PEAK)
    table = p.roofline(**LIMITS).set_index("path")
    points = [
        (t.name, *point) for t in traces for point in zip(t.customdata, t.x, t.y, strict=True)
    ]
    assert [point[1] for point in points] == ["Net.Linear", "Net.ReLU", "Net.Tiny"]
    for bound, path, x, y in points:
        assert bound == table.bound[path]
        assert y / min(PEAK, x * BANDWIDTH) == pytest.approx(table.efficiency[path])
    assert "longest 1 of 3" in p.plot("roofline", limit=1, **LIMITS).layout.title.text


def test_rows_that_do_next_to_nothing_do_not_stretch_the_axis(p):
    figure = p.plot("roofline", peak_flops=1e9 * PEAK, bandwidth=1e9 * BANDWIDTH)
    assert min(min(trace.y) for trace in figure.data) == pytest.approx(figure.data[0].y[0] / 1e4)


def test_without_a_roofline_the_chart_says_why(p):
    assert "peak_flops" in p.plot("roofline").layout.annotations[0].text
    assert "comparison" in nbprof.compare(p, p).plot("roofline").layout.annotations[0].text
    with pytest.raises(nbprof.ProfileError, match="peak_flops must be"):
        p.plot("roofline", peak_flops=-1)


def test_text_and_markdown_list_the_longest_rows(p):
    assert "Roofline" not in str(p)
    p.roofline(**LIMITS, keep=True)
    assert "The roof is 1 TFLOP/s in float32, 100 GB/s." in str(p)
    lines = [line.split() for line in str(p).splitlines()]
    assert ["Net.ReLU", "100", "µs", "7.63", "MiB", "0", "80", "GB/s", "80%", "memory"] in lines
    assert "| Net.Linear | 4.00 ms | 11.4 MiB | 167 | 500 GFLOP/s | 50% | compute |" in (
        p.to_markdown()
    )


@pytest.mark.browser
def test_the_explorer_draws_it_and_gives_each_row_its_fix(p, open_page):
    p.roofline(**LIMITS, keep=True)
    page = open_page(p)
    row(page, "Net.ReLU").click()
    details = page.get_by_label("Details", exact=True)
    details.get_by_text("80% of the roof").wait_for()
    assert "Move fewer bytes" in details.inner_text()
    page.get_by_role("tab", name="Roofline").click()
    names = [trace["name"] for trace in chart(page, "1 TFLOP/s")]
    assert names == ["roof", "compute", "memory", "overhead"]
    points = page.locator(".scatterlayer .point")
    others, own, more = points.evaluate_all("all => all.map(point => +point.style.opacity)")
    assert own > 3 * max(others, more)
