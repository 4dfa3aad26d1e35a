"""The total in the header, a finding's code, and ticking rows for a forecast."""

import html
import re

import pytest
import torch

import nbprof
from nbprof.analysis.findings import checkpoint
from nbprof.ui.static import render_html
from nbprof.ui.view_model import ViewModel
from nbprof.units import format_bytes
from tests.support.changes import stack
from tests.ui.screen import chart, press, row


@pytest.fixture(scope="module")
def profile():
    model = stack()
    with nbprof.profile() as p:
        for _ in range(12):
            model.zero_grad()
            model(torch.ones(1000, 16)).mean().backward()
    return p


@pytest.fixture(autouse=True)
def small_savings_count(monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_SAVING_BYTES", 2**20)


def test_every_view_divides_the_total_and_gives_the_code(profile):
    budget, code = profile.summary.memory["cpu"], profile.findings[0].code
    page = html.unescape(render_html(ViewModel(profile._data()), "cpu", None))
    markdown = profile.to_markdown()
    for shown in (str(profile), page, markdown):
        total, older = format_bytes(budget.total_bytes), format_bytes(budget.older_bytes)
        assert f"total {total} (peak + {older} already in use)" in shown.replace("\\", "")
        assert f"Of the total: parameters {format_bytes(budget.parameter_bytes)}" in shown
        assert f"activations {format_bytes(budget.peak_activation_bytes)}" in shown
    assert code in str(profile) and code in page
    assert code in re.sub(r"(?m)^ {6}", "", markdown)
    assert "Of the total" not in str(nbprof.compare(profile, profile))


@pytest.mark.browser
def test_ticked_rows_are_forecast_as_in_python(profile, open_page):
    from playwright.sync_api import expect

    page = open_page(profile)
    page.get_by_text("Code", exact=True).click()
    expect(page.locator(".nbprof-findings pre")).to_have_text(profile.findings[0].code)
    expect(page.locator(".nbprof-tick")).to_have_count(0)
    press(page, "Memory")
    expect(page.locator(".nbprof-budget > div").first).to_contain_text("Total")
    strip = page.locator(".nbprof-forecast")

    def shows(names):
        forecast = profile.forecast(names)
        expect(strip).to_contain_text(f"With {len(forecast.checkpoint)} checkpointed")
        expect(strip.locator("b").first).to_have_text(format_bytes(forecast.peak_bytes))
        expect(strip.locator("b").nth(1)).to_have_text(format_bytes(forecast.total_bytes))
        expect(strip.locator("pre")).to_have_text(forecast.code)
        return forecast

    row(page, "model.layers").get_by_role("checkbox").check()
    forecast = shows("Residual")
    page.locator(".nbprof-plot .legendtext", has_text="forecast").wait_for()
    drawn = chart(page, "tensor memory")[-1]["y"]
    assert max(filter(None, drawn)) * 2**20 == pytest.approx(forecast.peak_bytes)
    start, end = page.locator(".nbprof-plot").evaluate("plot => plot.layout.xaxis.range")
    assert 0 < end - start < max(chart(page, "tensor memory")[0]["x"]) / 2

    row(page, "model.layers.1").get_by_role("checkbox").press("Space")
    shows([f"model.layers.{i}" for i in (0, 2, 3, 4, 5)])
    expect(row(page, "model.layers.1").get_by_role("checkbox")).to_be_focused()
    row(page, "model").get_by_role("checkbox").check()
    shows("model")
    expect(row(page, "model.layers.0").get_by_role("checkbox")).not_to_be_checked()
    press(page, "Clear")
    expect(strip).to_contain_text("Tick rows")
