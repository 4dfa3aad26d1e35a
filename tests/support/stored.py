"""Checks on profiles that went through a file."""

import gzip
import json
import pickle
import zipfile

import pandas as pd

import nbprof
from nbprof.formats.redaction import redacted
from nbprof.model import schema
from nbprof.ui import payload
from nbprof.ui.static import render_html
from nbprof.ui.view_model import ViewModel


def assert_same(loaded, original, check_dtype=True, verbatim=False):
    """With `verbatim`, the text that a file leaves out by default must be the same too."""
    loaded, original = (
        nbprof.Profile._of(redacted(p._data(), verbatim)) for p in (loaded, original)
    )
    for name in schema.FRAMES:
        got, wanted = getattr(loaded, name), getattr(original, name)
        if not check_dtype:
            got, wanted = (
                frame.astype(object).where(frame.notna(), None) for frame in (got, wanted)
            )
        pd.testing.assert_frame_equal(
            got, wanted, check_exact=True, check_dtype=len(wanted) > 0, check_column_type=False
        )
    assert (loaded.notes, loaded.env) == (original.notes, original.env)
    assert loaded.summary == original.summary
    assert str(loaded) == str(original)


def rewritten(source, folder, member, change):
    """A copy of a `.nbprof` file, after `change` has had one of its documents."""
    with zipfile.ZipFile(source) as archive:
        documents = {name: json.loads(archive.read(name)) for name in archive.namelist()}
    change(documents[member])
    with zipfile.ZipFile(path := folder / "changed.nbprof", "w") as archive:
        for name, document in documents.items():
            archive.writestr(name, json.dumps(document))
    return path


def sent(result):
    """What the browser is sent, by name, with the static tree. plotly.js is left out."""
    model = ViewModel(result._data())
    makers = payload.resources(model) | {"main": lambda: payload.main(model, None)}
    del makers["plotly"]
    found = {name: json.loads(gzip.decompress(make())) for name, make in makers.items()}
    return found | {view: render_html(model, view, None) for view in schema.VIEWS}


def use_every_view(result, folder):
    """Show and export a profile or a comparison of the model `net`, and find the model in each."""
    assert "net" in str(result)
    assert str(pickle.loads(pickle.dumps(result))) == result.to_text()
    assert "net" in sent(result)["main"]["table"]["rows"]["columns"]["path"]
    assert "net" in result.widget().df.path.tolist()
    assert all("net" in result.plot(kind).to_json() for kind in ("icicle", "top"))
    result.to_html(folder / "page.html")
    assert b"net" in (folder / "page.html").read_bytes()
    if isinstance(result, nbprof.Comparison):
        return
    assert len(result.by_type()) and isinstance(result.findings, list)
    assert nbprof.compare(result, result).df.cpu_ms_delta.eq(0).all()
    result.save(folder / "again.nbprof")
    assert str(nbprof.load(folder / "again.nbprof")) == result.to_text()
    if len(result.timeline):
        assert all(result.plot(kind).data for kind in ("timeline", "memory"))
        result.to_chrome_trace(folder / "spans.json")
        assert b'"net"' in (folder / "spans.json").read_bytes()
