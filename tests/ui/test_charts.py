import numpy as np
import pandas as pd
import pytest

import nbprof
from nbprof.model import schema
from tests.ui import samples

Figure = pytest.importorskip("plotly.graph_objects").Figure


@pytest.mark.parametrize("kind", ["icicle", "top", "timeline", "memory"])
def test_every_kind_draws_in_every_view_or_says_why_not(kind):
    on_cpu, on_gpu = samples.decoder(), samples.decoder(gpu=True)
    for result in (on_gpu, nbprof.compare(on_gpu, samples.decoder(gpu=True, slow=1, layers=5))):
        for view in ("cpu", "memory"):
            figure = result.plot(kind, view=view)
            assert isinstance(figure, Figure)
            assert figure.data
    empty = on_cpu.plot(kind, view="cuda")
    assert not empty.data
    assert empty.layout.annotations[0].text == samples.NO_GPU


@pytest.mark.parametrize(("view", "column"), [("cuda", "cuda_ms"), ("memory", "cpu_at_peak_bytes")])
def test_the_icicle_draws_the_view(view, column):
    profile = samples.decoder(gpu=True)
    (trace,) = profile.plot("icicle", view=view).data
    expected = profile.df[profile.df[column] > 0]
    assert list(trace.ids) == expected.path.tolist()
    assert list(trace["values"]) == pytest.approx(expected[column].tolist())


def test_a_large_icicle_is_a_connected_top_part_and_says_so():
    figure = samples.wide(3000).plot("icicle", view="cpu")
    (trace,) = figure.data
    assert len(trace.ids) == 200
    assert set(trace.parents) <= {"", *trace.ids}
    assert "the largest 200 of 3,000 rows" in figure.layout.title.text


def test_top_ranks_self_time_within_a_path():
    profile = samples.decoder()
    (trace,) = profile.plot("top", limit=3).data
    assert trace.customdata == ("model.layers.2.mlp.fc", "AdamW.step", "model.head")
    assert trace.x == (15, 15, 12)
    (trace,) = profile.plot("top", path="model.layers.0.attn").data
    assert trace.text == ("3.00 ms", "1.00 ms")


def test_the_timeline_nests_spans_in_lanes_and_adds_streams_on_cuda():
    profile = samples.decoder(gpu=True)
    assert profile.plot("timeline", view="cpu").layout.yaxis.ticktext == ("main thread", "thread 2")
    figure = profile.plot("timeline", path="model.head")
    assert figure.layout.yaxis.ticktext == ("main thread", "thread 2", "GPU 0 stream 7")
    forward, backward = figure.data
    assert (forward.y, backward.y) == ((0, 1, 1, 5), (2.5, 3.5))
    assert (forward.base, forward.x) == ((0, 0, 25, 26), (30, 1, 4, 0.8))
    assert forward.selectedpoints == (2, 3)
    assert "the longest 2 of 6" in profile.plot("timeline", limit=2).layout.title.text


def test_backward_nodes_join_into_nested_module_spans():
    nodes = [("head", 0, 1), ("head", 1, 2), ("layers.0.mlp.act", 3, 1), ("head", 50, 1)]
    rows = [(f"model.{name}", "backward", "cpu", "main thread", *times) for name, *times in nodes]
    frames = {"timeline": pd.DataFrame(rows, columns=list(schema.TIMELINE))}
    (trace,) = samples.profile_of(samples.decoder_table(), frames=frames).plot("timeline").data
    assert list(zip(trace.customdata, trace.base, trace.x, trace.y, strict=True)) == [
        ("model", 0, 4, 0),
        ("model.head", 0, 3, 1),
        ("model.layers.0", 3, 1, 1),
        ("model.layers.0.mlp", 3, 1, 2),
        ("model.layers.0.mlp.act", 3, 1, 3),
        ("model", 50, 1, 0),
        ("model.head", 50, 1, 1),
    ]


def test_memory_marks_the_peak_and_its_owners():
    layout = samples.decoder().plot("memory").layout
    assert (layout.shapes[0].x1, layout.shapes[0].y1, layout.xaxis.range[0]) == (28, 60, 0)
    assert layout.annotations[0].text.startswith(
        "<b>Peak 60.0 MiB</b> in model.head<br>self 30.0 MiB, total 30.0 MiB: model.embed"
    )


def test_thinning_memory_keeps_the_peak():
    sizes = np.random.default_rng(0).uniform(0, 500, 10_000)
    sizes[4321] = 999
    points = {"device": "cpu", "time_ms": np.arange(10_000.0), "bytes": sizes, "path": schema.ROOT}
    frames = {"memory_timeline": pd.DataFrame(points)}
    figure = samples.profile_of(samples.decoder_table(), frames=frames).plot("memory", limit=100)
    assert len(figure.data[0].y) <= 100
    assert max(figure.data[0].y) == 999
    assert "of 10,000 points" in figure.layout.title.text


def test_a_comparison_is_coloured_by_change():
    (trace,) = nbprof.compare(samples.decoder(), samples.decoder(slow=1, layers=5)).plot().data
    colour = dict(zip(trace.ids, trace.marker.colors, strict=True))
    assert [colour[f"model.layers.{n}"] for n in range(5)] == [0, 100, -50, 0, 100]


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("pie", {}, "kind must be"),
        ("top", {"view": "gpu"}, "view must be"),
        ("top", {"path": "nowhere"}, "nowhere"),
        ("top", {"limit": 0}, "limit must be"),
        ("top", {"colour": "red"}, "colour"),
    ],
)
def test_a_bad_option_is_named(kind, options, cause):
    with pytest.raises(nbprof.ProfileError, match=cause):
        samples.decoder().plot(kind, **options)
