"""In a dry run, checkpoints are read without their weights, and are never written or removed."""

from __future__ import annotations

import builtins
import io
import os
import re
import shutil
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nbprof.capture.backend.dry.hollow import kind_of
from nbprof.capture.backend.dry.patches import Patches
from nbprof.capture.python_stack import outward

_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|bin|safetensors|pkl|pickle|npz|distcp)\b")
#: What these write is a download, which is wanted.
_DOWNLOADERS = ("huggingface_hub", "torch.hub", "torchvision.datasets", "datasets", "filelock")
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
#: A generator's state is bytes that C++ must be able to read, and is no larger than this.
_MAX_STATE_BYTES = 8192


def _name(file: Any) -> str | None:
    """The absolute path, if `file` is one."""
    is_path = isinstance(file, str | bytes | os.PathLike)
    return os.path.abspath(os.fsdecode(file)) if is_path else None


def _is_download() -> bool:
    names = (str(frame.f_globals.get("__name__")) for frame in outward(sys._getframe()))
    return any(f"{name}.".startswith(f"{home}.") for name in names for home in _DOWNLOADERS)


def _with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of nested dictionaries and lists, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(member, change) for member in value)
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        copy = value.copy()
        copy.update({key: _with_tensors(member, change) for key, member in value.items()})
        return copy
    return value


class Checkpoints:
    """`on_save` is called whenever something was not written."""

    def __init__(self, on_save: Callable[[], None]) -> None:
        self._on_save = on_save
        #: What was not written, with meta tensors, by its path or the id of its stream.
        self._unwritten: dict[str | int, Any] = {}
        self._patched: set[str] = set()

    def patch(self, patches: Patches) -> None:
        """Cover the packages that have been imported, each of them once."""
        self._machine = patches.machine
        packages = {
            "torch": self._patch_torch,
            "safetensors": self._patch_safe_open,
            "safetensors.torch": self._patch_safetensors,
            "transformers.modeling_utils": self._patch_transformers,
        }
        for name, patch in packages.items():
            if name not in self._patched and (module := sys.modules.get(name)):
                self._patched.add(name)
                patch(patches, module)

    def _patch_torch(self, patches: Patches, module: Any) -> None:
        patches.wrap_everywhere(module, "save", self._save)
        patches.wrap_everywhere(module, "load", self._load)
        for owner in (builtins, io, Path):
            patches.wrap(owner, "open", self._open)
        if shell := sys.modules.get("IPython.core.interactiveshell"):
            patches.wrap(shell, "io_open", self._open)  # A cell's `open` is IPython's own.
        for owner in (os, Path):
            for name in ("remove", "unlink"):
                patches.wrap(owner, name, self._remove)
            for name in ("rename", "replace"):
                patches.wrap(owner, name, self._move)
        for saver in (module.jit, module.jit.RecursiveScriptModule, module.export):
            patches.wrap(saver, "save", lambda *_, **__: self._on_save())
        for name in ("copy", "copy2", "copyfile", "move"):
            patches.wrap(shutil, name, self._move)
        patches.wrap(shutil, "rmtree", self._remove_folder)

    def _patch_safe_open(self, patches: Patches, module: Any) -> None:
        def open_hollow(
            real: Any, filename: Any, framework: str, device: Any = "cpu", **_: Any
        ) -> Any:
            if framework not in ("pt", "torch", "pytorch"):
                return real(filename, framework, device)
            return _Safetensors(real(filename, "np"), device)

        patches.wrap_everywhere(module, "safe_open", open_hollow)

    def _patch_safetensors(self, patches: Patches, module: Any) -> None:
        def save(real: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
            self._save(real, tensors, filename)

        def load(real: Any, filename: Any, device: Any = "cpu", **kwargs: Any) -> Any:
            if _name(filename) in self._unwritten:
                return self._load(real, filename, device)
            return real(filename, device, **kwargs)

        patches.wrap_everywhere(module, "save_file", save)
        patches.wrap_everywhere(module, "load_file", load)

    def _patch_transformers(self, patches: Patches, module: Any) -> None:
        """Beside the weights, it would write the configuration and remove older shards."""
        patches.wrap(module.PreTrainedModel, "save_pretrained", lambda *_, **__: self._on_save())

    def _save(self, real: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        def described(tensor: Tensor) -> Tensor:
            if _is_state(tensor) and type(tensor) is Tensor:
                return tensor
            return torch.empty_like(tensor, device="meta")

        self._unwritten[_name(f) or id(f)] = _with_tensors(obj, described)
        self._on_save()

    def _load(self, real: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_named = isinstance(map_location, str | torch.device)
        device = kind_of(torch.device(map_location)) if is_named else "cpu"
        if (key := _name(f) or id(f)) in self._unwritten:
            found = self._unwritten[key]
        else:
            kwargs["mmap"] = isinstance(key, str) and zipfile.is_zipfile(key)
            with self._machine.suspended():
                found = real(f, "cpu", *args, **kwargs)
        return _with_tensors(found, lambda x: x if _is_state(x) else self._machine.adopt(x, device))

    def _is_guarded(self, file: Any) -> bool:
        if (name := _name(file)) is None:
            return False
        is_checkpoint = name in self._unwritten or _CHECKPOINT.search(os.path.basename(name))
        return bool(is_checkpoint) and not _is_download()

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Whatever its name, a file that would be emptied for binary data may be a checkpoint."""
        __tracebackhide__ = True
        if set(mode) & set("wx") and (name := _name(file)) and not kwargs.get("opener"):
            is_emptied = "b" in mode and os.path.isfile(name) and os.path.getsize(name) > 0
            if self._is_guarded(file) or (is_emptied and not _is_download()):
                self._unwritten.setdefault(name, {})
                self._on_save()
                file, mode = Path(os.devnull), mode.replace("x", "w")
        return real(file, mode, *args, **kwargs)

    def _remove(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_guarded(path):
            real(path, *args, **kwargs)

    def _remove_folder(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not any(map(self._is_guarded, Path(os.fsdecode(path)).rglob("*"))):
            real(path, *args, **kwargs)

    def _move(self, real: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_guarded(src) or self._is_guarded(dst)):
            return real(src, dst, *args, **kwargs)
        source, target = _name(src), _name(dst)
        if source in self._unwritten and target:
            self._unwritten[target] = self._unwritten[source]
        self._on_save()
        return dst


def _is_state(tensor: Tensor) -> bool:
    is_bytes = tensor.dtype is torch.uint8 and tensor.ndim == 1 and not tensor.is_meta
    return is_bytes and len(tensor) <= _MAX_STATE_BYTES


class _Safetensors:
    """An open file, of which only the header is read."""

    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> _Safetensors:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._file.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name)[...]

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._file.keys()}  # noqa: SIM118


class _Slice:
    def __init__(self, entry: Any, device: Any) -> None:
        self.get_shape, self.get_dtype, self._device = entry.get_shape, entry.get_dtype, device

    def __getitem__(self, index: Any) -> Tensor:
        code = self.get_dtype()
        name = _DTYPES.get(code) or {"F": "float", "I": "int", "U": "uint"}[code[0]] + code[1:]
        whole = torch.empty(self.get_shape(), dtype=getattr(torch, name), device="meta")
        # From the meta device, its values are not known, as they should not be.
        return whole[index].to(self._device, copy=True)
