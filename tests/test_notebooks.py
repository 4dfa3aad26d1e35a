"""Every notebook runs from top to bottom, and what its prose says is true."""

import pytest

from tests.ui.lab import REPOSITORY, jupyter_environment

nbformat = pytest.importorskip("nbformat")
NotebookClient = pytest.importorskip("nbclient").NotebookClient

NOTEBOOKS = sorted((REPOSITORY / "notebooks").glob("*.ipynb"))

#: Run after a notebook's own cells.
CLAIMS = {
    "quickstart": """
assert p.df.set_index("path").calls["model.blocks.0.attn"] == 5
assert _modprof.df.flops[0] > 0
""",
    "bottleneck": """
assert "data_wait" in [finding.rule for finding in first.findings]
assert "data_wait" not in [finding.rule for finding in second.findings]
assert "self_time" in [finding.rule for finding in second.findings]
forward = second.by_type().set_index("type").cpu_fwd_ms
assert forward["PositionBias"] > forward["Linear"]
file, _, source = by_line.cpu_fwd_ms.idxmax()
assert file == "Cell In[1]" and source.startswith("clipped = ")
fixes = change.df[(change.df.kind == "data") | (change.df.name == "bias")]
assert fixes.status.tolist() == ["faster"] * 4, change
""",
    "before_and_after": """
assert torch.equal(model[0].attention.qkv.weight, weights) and not optimizer.state
assert "FuseAttention" in set(tuned.df.change[tuned.df.chosen]), tuned
attention = change.df[change.df.name == "attention"]
assert (attention.cpu_ms_after < attention.cpu_ms_before).tolist() == [True] * 2, change
assert change.df.cpu_peak_bytes_after[0] < change.df.cpu_peak_bytes_before[0] / 2
assert model[0].attention.fused and inference.max_error > 0
""",
    "steps": """
assert len(generation.steps) == 24 and len(decode.steps) == 23
assert "first" in str(generation).split()
assert decode_ms > prefill_ms
grows = [any(f.rule == "memory_growth" for f in p.findings) for p in (generation, leaking, mended)]
assert grows == [False, True, False] and mended.steps.cpu_live_bytes[1:-1].nunique() == 1
assert epoch.summary.covers == "steps 5, 15 and 25 of 30"
""",
    "fine_tune": """
assert slow.pipeline.stage[slow.pipeline.cpu_ms.idxmax()] == "FixSpelling"
assert [f.path for f in slow.findings if "is FixSpelling" in f.evidence] == ["train_dataloader"]
assert "data_wait" not in [finding.rule for finding in fast.findings] and fast_loss == slow_loss
assert fast.metrics()["nbprof/tokens_per_s"] > slow.metrics()["nbprof/tokens_per_s"]
""",
    "compiled": """
assert first.compiles.path[first.compiles.kind == "graph_break"].tolist() == ["fast.0"]
assert "graph_break" in [finding.rule for finding in first.findings]
assert second.details.graph_breaks.isna().all()
assert second.df.kind[second.df.name == "norm"].tolist() == ["fused"] * 2
assert change.df.status[change.df.name == "act"].tolist() == ["faster"] * 2, change
""",
    "out_of_memory": """
(found,) = [finding for finding in leaking.findings if finding.rule == "untracked_memory"]
assert "scores.append(" in found.evidence and "`scores`" in found.action, found
assert "untracked_memory" not in [finding.rule for finding in mended.findings]
assert failed.summary.failure.path == "ranker.1"
assert failed.summary.failure.post_mortem.cause == "too large"
""",
    "will_it_fit": """
assert gib.fits.tolist() == [False, False, False, True] and gib.total.is_monotonic_decreasing, gib
assert largest.size >= 4
""",
    "memory_peak": """
at_peak = f"{device}_at_peak_bytes"
for profile, owner in ((plain, "model.head.loss"), (chunked, "model.blocks")):
    rows = profile.df.set_index("path")[at_peak]
    assert rows[owner] > rows["(cell)"] / 2, rows
assert lean.df[at_peak][0] < 0.7 * chunked.df[at_peak][0] < 0.35 * plain.df[at_peak][0]
assert abs(peaks["forecast"] / peaks["lean"] - 1) < 0.05, peaks
assert plain.forecast("Head").peak_bytes > 0.99 * peaks["plain"]
assert plain.forecast(batch=1 / 8).peak_bytes < peaks["plain"] / 5
""",
}


def test_every_claim_has_its_notebook():
    assert set(CLAIMS) <= {path.stem for path in NOTEBOOKS}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_cleanly(path, tmp_path, monkeypatch):
    for name, value in jupyter_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    if path.stem == "before_and_after":
        # Its verdicts have to hold as a reader gets them, with torch's default threads.
        monkeypatch.delenv("OMP_NUM_THREADS")
        # Other tests share the cores, and there a thread that spins holds up the one it waits for.
        monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS.get(path.stem, "")))
    NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=tmp_path)

    assert len(nbformat.writes(notebook)) < 4_000_000, "a second copy of plotly.js was saved"
    for cell in notebook.cells:
        outputs = cell.get("outputs", [])
        assert not [output.text for output in outputs if output.get("name") == "stderr"]
        if cell.source.startswith("%%modprof") and "--quiet" not in cell.source:
            pages = [output.get("data", {}).get("text/html", "") for output in outputs]
            assert any("nbprof-static" in page for page in pages), cell.source
