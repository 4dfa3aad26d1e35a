"""torch's private API is used only in nbprof/capture/backend/, so a new torch is mended there."""

import ast
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).resolve().parents[1] / "nbprof"
BACKEND = PACKAGE / "capture" / "backend"
#: Python, IPython and Lightning give these an underscore.
OTHERS = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_make", "_replace"}
OTHERS |= {"_ipython_display_", "_lightning_module", "_repr_mimebundle_", "_stage"}
OTHERS |= {"_run_module_as_main"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def private_to_torch():
    """The private attributes of the objects that nbprof is handed, tensors aside."""
    module = torch.nn.Linear(1, 1)
    loader = torch.utils.data.DataLoader([0])
    objects = (module, torch.optim.Optimizer, loader, iter(loader))
    return {name for each in objects for name in dir(each) if is_private(name)}


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
            ):
                yield name


def private_uses(tree, own, torchs):
    """Yields the line and text of each use.

    Types are not known here, so a private attribute is taken for torch's unless nbprof defines one
    of that name and torch's common objects do not.
    """
    allowed = (own - torchs - set(dir(torch.Tensor))) | OTHERS
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                found = any(is_private_path(each.name) for each in names)
            case ast.ImportFrom(module=module, names=names):
                found = any(is_private_path(f"{module}.{each.name}") for each in names)
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name) if name in own:
                found = False
            case ast.Attribute(attr=name):
                found = is_private(name) and (
                    name not in allowed or is_private_path(ast.unparse(node))
                )
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                found = is_private(name) and name not in allowed
            case ast.Constant(value=str(text)):
                found = text in torchs - own or is_private_path(text)
            case _:
                found = False
        if found:
            yield node.lineno, ast.unparse(node)


def is_private_path(path):
    return re.fullmatch(r"torch(\.\w+)+", path) and any(map(is_private, path.split(".")))


def test_only_the_backend_uses_it():
    paths = [path for path in PACKAGE.rglob("*.py") if BACKEND not in path.parents]
    trees = {path: ast.parse(path.read_bytes()) for path in paths}
    own, torchs = {name for tree in trees.values() for name in defined_in(tree)}, private_to_torch()
    uses = [
        f"{path.relative_to(PACKAGE)}:{line}: {text}"
        for path, tree in trees.items()
        for line, text in private_uses(tree, own, torchs)
    ]
    assert not uses, "Move these into nbprof/capture/backend/:\n" + "\n".join(uses)


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "torch.cuda._mine()",
        "tensor._version",
        "module._modules",
        "self._forward_hooks",
        "event._unheard_of",
        "getattr(model, '_orig_mod', model)",
        "vars(iterator).get('_num_workers')",
        "sys.modules.get('torch._dynamo')",
    ],
)
def test_each_form_of_use_is_found(code):
    own = {"_mine", "_modules", "_version"}
    assert list(private_uses(ast.parse(code), own, private_to_torch()))
