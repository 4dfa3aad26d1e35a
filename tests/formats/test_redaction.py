"""Private text stays in the process, by every way out, unless `verbatim` asks for it."""

import base64
import copy
import importlib
import io
import pickle
import pickletools
import re
import sys
import zipfile
import zlib

import pytest
import torch

import nbprof
from nbprof.cli import main
from nbprof.formats.redaction.code import blank_code
from nbprof.formats.redaction.text import blank_note
from nbprof.model.notes import Note

MODEL = '''
import torch

class Net(torch.nn.Module):
    def extra_repr(self):
        return "url='SECRET_setting'"

    def forward(self, x, mode):
        """SECRET_docstring"""
        token = "SECRET_literal"  # SECRET_comment
        text = f"""{len(token)}
            SECRET_second_line {x.sin().shape}
        """
        return x * len(token + text)

class Branch(torch.nn.Module):
    def forward(self, x, mode):
        return x + 1 if mode == "SECRET_guard" else x * 2
'''
IN_CODE = {"SECRET_docstring", "SECRET_literal", "SECRET_comment", "SECRET_second_line"}
ALL = {*IN_CODE, "SECRET_setting", "SECRET_folder", "SECRET_message", "SECRET_guard"}


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("home") / "SECRET_folder").mkdir()
    (folder / "private_model.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        module = importlib.import_module("private_model")
    net, branch = module.Net(), module.Branch()
    branch.compile(backend="eager")
    with pytest.raises(ValueError), nbprof.profile(lines=True) as profile:
        for mode in ("SECRET_guard", "other"):
            branch(net(torch.ones(2), mode), mode)
        raise ValueError("_".join(["SECRET", "message"]))
    yield profile
    del sys.modules["private_model"]


def unpacked(data):
    """The bytes, with whatever is compressed inside them."""
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    if data.startswith((b"\x1f\x8b", b"\x78\x9c")):
        return zlib.decompress(data, 47)
    if data.startswith(b"\x80"):
        inner = [value for _, value, _ in pickletools.genops(data) if isinstance(value, bytes)]
    else:
        inner = map(base64.b64decode, re.findall(rb"H4sI[\w+/=]+", data))
    return data + b"".join(map(unpacked, inner))


def secrets(data):
    data = data.encode() if isinstance(data, str) else data
    return {found.decode() for found in re.findall(rb"SECRET_[a-z_]+", unpacked(data))}


@pytest.mark.parametrize(
    ("method", "kept"),
    [("save", ALL), ("to_html", ALL - {"SECRET_guard"}), ("to_chrome_trace", set())],
)
def test_a_file_has_private_text_only_when_asked(crashed, method, kept, tmp_path):
    getattr(crashed, method)(tmp_path / "plain")
    getattr(crashed, method)(tmp_path / "verbatim", verbatim=True)
    assert not secrets((tmp_path / "plain").read_bytes())
    assert secrets((tmp_path / "verbatim").read_bytes()) >= kept


def test_text_pickles_and_widget_state_have_none(crashed):
    for result in (crashed, crashed.select(steps=0), nbprof.compare(crashed, crashed)):
        texts = result.to_text(), result.to_markdown(), result.to_csv(), result.plot().to_json()
        for export in (*texts, pickle.dumps(result), result.widget()._payload):
            assert not secrets(export)
    assert "SECRET_message" in secrets(crashed.to_markdown(verbatim=True))
    assert secrets(crashed.widget(verbatim=True)._payload) >= IN_CODE


def test_the_code_and_the_type_of_the_error_stay(crashed):
    shared = pickle.loads(pickle.dumps(crashed))
    assert (shared.summary.failure.type, shared.summary.failure.message) == ("ValueError", "")
    own = shared.lines[shared.lines.file == "private_model.py"]
    assert {'token = "…"', "return x * len(token + text)"} <= set(own.source)
    assert shared.df.equals(crashed.df)


def test_the_profile_in_memory_and_its_copies_stay_whole(crashed):
    pickle.dumps(crashed)
    for profile in (crashed, copy.deepcopy(crashed)):
        assert secrets("".join(profile.sources.source)) >= IN_CODE
        assert "SECRET_message" in str(profile)


def test_the_command_line_takes_verbatim(crashed, tmp_path, capsys):
    crashed.save(whole := tmp_path / "whole.nbprof", verbatim=True)
    for words, kept in (([], set()), (["--verbatim"], ALL)):
        main(["show", str(whole), "--markdown", "-o", str(tmp_path / "out"), *words])
        assert secrets((tmp_path / "out").read_bytes()) == kept
        assert bool(secrets(capsys.readouterr().out)) == bool(kept)


def test_a_pickle_names_no_class_but_the_results(crashed):
    comparison = nbprof.compare(crashed, crashed)
    names = [value for _, value, _ in pickletools.genops(pickle.dumps(comparison, 2))]
    classes = {name for name in names if isinstance(name, str) and re.match(r"\w+\.[\w.]+ ", name)}
    assert classes == {"nbprof.comparison Comparison", "nbprof.result Profile"}
    assert pickle.loads(pickle.dumps(comparison)).df.equals(comparison.df)


@pytest.mark.parametrize(
    ("code", "blanked"),
    [
        ("f(b'a#b', r\"\\\"\")  # it's", "f(b'…', r\"…\")"),
        ('x = f"{d["k"]:>{n}} a" + y', 'x = f"…" + y'),
        ("x = '''a\n  b'''; y = ''", "x = '''…\n  …'''; y = ''"),
        ("x = 'never closed", "x = '…"),
    ],
)
def test_every_form_of_string_is_blanked(code, blanked):
    assert blank_code(code) == blanked


def test_a_fault_of_nbprofs_own_keeps_only_its_type():
    note = Note("The lines may be incomplete: KeyError('a row').", "fault")
    assert blank_note(note) == "The lines may be incomplete: KeyError."
