"""The manual keeps up with the code."""

import inspect
import re

import pytest

import nbprof
from nbprof.magic.options import make_parser
from tests.support.guide import DOCS, guide_cells
from tests.ui.lab import jupyter_environment

PUBLIC = [name for name in nbprof.__all__ if not name.startswith("_")]


def public_functions():
    for name in PUBLIC:
        member = getattr(nbprof, name)
        if not inspect.isclass(member):
            yield member
        # A Change's methods are for subclasses to override, and the class explains their argument.
        elif not issubclass(member, (Exception, nbprof.Change)):
            methods = inspect.getmembers(member, inspect.isfunction)
            yield from (method for name, method in methods if not name.startswith("_"))


@pytest.mark.parametrize("function", list(public_functions()), ids=lambda f: f.__qualname__)
def test_a_public_function_explains_each_argument(function):
    explained = re.findall(r"^    \**(\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert set(inspect.signature(function).parameters) - {"self"} <= set(explained)


def test_the_reference_has_every_public_name():
    page = (DOCS / "reference" / "api.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: nbprof\.(\w+)$", page, re.MULTILINE)) == sorted(PUBLIC)


def test_the_magics_page_has_every_option():
    page = (DOCS / "magic.md").read_text("utf-8")
    rows = [line for line in page.splitlines() if line.startswith("| `")]
    options = re.findall(r"\[(--?\w[\w-]*)|\| (--\w+)", make_parser().format_usage())
    flags = {first or second for first, second in options} - {"-h"}
    assert flags == set(re.findall(r"`(--?\w[\w-]*)", "".join(rows)))


#: What the guide's prose says, checked after its own cells.
GUIDE_CLAIMS = """
attention = before.df[before.df.name == "attn"]
assert attention.cpu_self_ms.sum() > before.df.cpu_ms[0] / 2
lines = by_line.lines[by_line.lines.source.str.contains("attn_weights", na=False)]
assert lines.cpu_at_peak_bytes.sum() > 0.8 * by_line.df.cpu_at_peak_bytes[0]
assert 'model.set_attn_implementation("sdpa")' in tuned.code, tuned
assert before.summary.memory["cpu"].total_bytes / after.summary.memory["cpu"].total_bytes > 3
"""


def test_the_guide_runs_and_says_what_happens(tmp_path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    for name, value in jupyter_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    cells = [nbformat.v4.new_code_cell(source) for source in (*guide_cells(), GUIDE_CLAIMS)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, timeout=600, kernel_name="python3").execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.outputs]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
