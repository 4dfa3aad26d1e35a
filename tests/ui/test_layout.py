"""What is in sight on a small screen, and that it can be read in a narrow or a dark one."""

import pytest

import nbprof
from tests.ui import samples
from tests.ui.screen import chart, choose, press, row

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

# JupyterLab's margins take the rest of a window 700 pixels wide.
NARROW = 590

CLIPPED = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"
CONTRASTS = r"""labels => labels.map(label => {
  const bar = getComputedStyle(label.parentNode.querySelector("path"));
  const text = getComputedStyle(label);
  const channels = colour => colour.match(/[\d.]+/g).slice(0, 3).map(value => value / 255);
  const over = (top, alpha, below) => top.map((c, at) => alpha * c + (1 - alpha) * below[at]);
  const page = channels(getComputedStyle(document.body).backgroundColor);
  const fill = over(channels(bar.fill), bar.opacity * bar.fillOpacity, page);
  const ink = over(channels(text.fill), text.opacity * text.fillOpacity, fill);
  const [a, b] = [fill, ink].map(colour => colour.reduce(
    (sum, c, at) => sum + [0.2126, 0.7152, 0.0722][at] * ((c + 0.055) / 1.055) ** 2.4, 0.05));
  return Math.max(a / b, b / a);
})"""


def overlap(one, other):
    a, b = one.bounding_box(), other.bounding_box()
    sides = (("x", "width"), ("y", "height"))
    return all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in sides)


def test_findings_tree_chart_and_details_share_a_small_screen(open_page):
    page = open_page(samples.decoder(layers=12, waits=True), width=1280, height=720)
    page.locator(".nbprof-finding").click()
    for view in ("CPU", "Memory"):
        press(page, view)
        chart(page, "CPU")
        for part in ("header", "findings", "grid", "plot", "details"):
            expect(page.locator(f".nbprof-{part}")).to_be_in_viewport(ratio=0.99)
        assert page.get_by_role("treegrid").bounding_box()["height"] > 9 * 22


def test_the_header_is_one_line_that_opens_to_every_fact_and_its_meaning(open_page):
    page = open_page(nbprof.compare(samples.decoder(), samples.decoder(layers=5)), width=330)
    header = page.locator(".nbprof-about")
    assert header.bounding_box()["height"] < 26
    header.get_by_text("More").click()
    expect(header.get_by_role("term").last).to_have_text("1 run before, 1 after")
    expect(header.get_by_role("definition").last).to_have_text("Repeats tell a change from noise.")


def test_a_name_comes_before_its_badges(open_page):
    blocks = [samples.layer(f"TransformerBlock_{n}", 9 if n == 0 else 1) for n in range(36)]
    df = samples.table(samples.node("GptOssForCausalLM", "GptOssForCausalLM", *blocks))
    page = open_page(samples.profile_of(df), width=NARROW)
    expect(row(page, "GptOssForCausalLM.TransformerBlock_0")).to_contain_text("×36")
    assert page.locator(".nbprof-label").evaluate_all(CLIPPED) == []


def test_a_comparisons_figures_and_amounts_are_whole_and_apart(open_page):
    change = nbprof.compare(samples.decoder(slowdown=9), samples.decoder(slow=1, slowdown=90))
    page = open_page(change, width=NARROW)
    assert page.locator(".nbprof-number").evaluate_all(CLIPPED) == []
    page.get_by_role("tab", name="Top rows").click()
    chart(page, "Change in self")
    plot = page.locator(".nbprof-plot").bounding_box()
    names = max(box["x"] + box["width"] for box in boxes(page, ".ytick"))
    amounts = boxes(page, ".bartext")
    assert len(amounts) == 2
    assert all(names < box["x"] < plot["x"] + plot["width"] - box["width"] for box in amounts)

    page.set_viewport_size({"width": 1100, "height": 720})
    expect(row(page, "model.layers.1")).to_contain_text("46×")
    assert page.locator(".nbprof-number").evaluate_all(CLIPPED) == []


def test_a_class_takes_the_room_that_the_names_on_screen_leave(open_page):
    def with_bias(type_):
        hidden = samples.node("a_very_long_name_that_is_out_of_sight_for_now", "Linear", fwd=1)
        top = samples.node("m", "Net", samples.node("bias", type_, hidden, fwd=1))
        return samples.profile_of(samples.table(top))

    page = open_page(nbprof.compare(with_bias("PositionBias"), with_bias("RotaryEmbedding")))
    choose(page, "Depth", "Depth 2")
    expect(row(page, "m.bias")).to_contain_text("PositionBias → RotaryEmbedding")
    assert page.locator(".nbprof-text").evaluate_all(CLIPPED) == []


def test_a_narrow_memory_view_keeps_one_scale_and_the_owners_values(open_page):
    long = samples.node("vision_tower_with_a_long_name", "Tower", samples.layer("0"), mib=30)
    df, full = samples.table(samples.node("model", "Net", long)), samples.decoder()
    frames = {"memory_timeline": full.memory_timeline}
    page = open_page(samples.profile_of(df, frames=frames, memory=full.summary.memory), width=330)
    press(page, "Memory")
    assert len({box["width"] for box in boxes(page, ".nbprof-budget .nbprof-meter")}) == 1
    page.get_by_role("tab", name="Peak over time").click()
    chart(page, "tensor memory")
    owner = page.locator(".annotation-text .line").nth(1)
    end = owner.evaluate(
        "line => line.getBoundingClientRect().left"
        " + line.getSubStringLength(0, line.textContent.lastIndexOf('MiB') + 3)"
    )
    (plot,) = boxes(page, ".nbprof-plot")
    assert end < plot["x"] + plot["width"]


def boxes(page, selector):
    return [element.bounding_box() for element in page.locator(selector).all()]


def test_a_dark_narrow_timeline_can_be_read(open_page):
    page = open_page(samples.decoder(), width=NARROW, color_scheme="dark")
    row(page, "model.head").click()
    page.get_by_role("tab", name="Timeline").click()
    chart(page, "Timeline")
    contrasts = page.locator(".bartext").evaluate_all(CONTRASTS)
    assert len(contrasts) >= 3
    assert min(contrasts) >= 4.5
    for other in (page.locator(".gtitle"), page.get_by_role("button", name="Reset")):
        assert not overlap(page.locator(".legend"), other)
