import re

import mistune
import pytest
from bs4 import BeautifulSoup

import nbprof
from nbprof.ui.markdown import render
from tests.support.synthetic import NET, noisy_runs
from tests.ui import samples

to_html = mistune.create_markdown(escape=False, plugins=["table", "strikethrough", "url", "math"])


def rendered(markdown):
    return BeautifulSoup(to_html(markdown), "html.parser")


def table(markdown):
    headings, *lines = ([c.text for c in tr(["th", "td"])] for tr in rendered(markdown)("tr"))
    return [dict(zip(headings, line, strict=True)) for line in lines]


def test_a_profile_gives_its_headline_findings_and_heaviest_rows():
    markdown = samples.decoder(waits=True, notes=["Threads overlapped."]).to_markdown(top=3)
    assert markdown.startswith("**80.0 ms** · **peak 60.0 MiB** · CPU, 4 threads")
    assert "model.layers.0.attn.proj, saves up to 8.00 ms" in rendered(markdown).li.text
    assert [(line["Module"], line["Self"]) for line in table(markdown)] == [
        ("model.layers.2.mlp.fc", "15.0 ms"),
        ("AdamW.step", "15.0 ms"),
        ("model.head", "12.0 ms"),
    ]
    assert markdown.endswith("\n\nNote: Threads overlapped.")


def test_a_comparison_leads_with_the_rows_that_have_a_verdict():
    after = NET | {"net/blocks/4/act": 0.6, "net/extra": 0.01, "net/stem": 8.4}
    change = nbprof.compare(noisy_runs(NET, 0, pairing="a"), noisy_runs(after, 1, pairing="a"))
    lines = table(change.to_markdown())
    assert len(lines) == 10
    assert [(line["Module"], line["Status"]) for line in lines[:2]] == [
        ("net.blocks.4.act", "slower"),
        ("net.extra", "added"),
    ]
    assert re.fullmatch(r"\+\d+% to \+1\d\d%", lines[0]["Interval"])


def test_a_row_at_the_last_level_stands_for_those_below_it():
    lines = table(render(samples.decoder(), depth=2, top=1))
    assert [line["Module"] for line in lines] == ["model.layers"]


def test_kernel_time_is_shown_for_a_gpu():
    assert "CUDA time" in samples.decoder(gpu=True).to_markdown()


def test_names_stay_text():
    names = [*samples.HOSTILE, "a|b", "`c`", "*d*", "[e](f)", "~~g~~", "\\|", "&amp;", "q_proj"]
    names += ["@team", "#12", "https://example.com/x", ":smile:", "`@a@b`"]
    leaves = [samples.node(name, name, fwd=99 - n) for n, name in enumerate(names)]
    profile = samples.profile_of(samples.table(samples.node("m", "M", *leaves)), notes=names)
    markdown = profile.to_markdown(top=len(names))
    printable = [name.replace("\n", " ").replace("\x1b", r"\x1b") for name in names]
    assert [line["Class"] for line in table(markdown)] == printable
    page = rendered(markdown)
    assert [p.text for p in page("p")][-len(names) :] == [f"Note: {name}" for name in printable]
    tags = {"p", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert {tag.name for tag in page(True)} == tags
    assert "m.q_proj" in markdown and "`@team`" in markdown


@pytest.mark.parametrize("top", [-1, 1.5, "3"])
def test_a_bad_count_is_named(top):
    with pytest.raises(nbprof.ProfileError, match="top must be"):
        samples.decoder().to_markdown(top=top)
