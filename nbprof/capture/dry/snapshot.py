"""Remembers the Python objects that a dry run could change, and puts them back.

Tensors need none of this, since the run works on stand-ins. Modules, optimizers, schedulers and
scalers are put back whole, with all that they hold. Any other object loses only what is hollow.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import functools
import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbprof.capture.backend.dry.hollow import AssumedFloat, Hollow
from nbprof.capture.python_stack import is_installed, local_variables
from nbprof.capture.random_state import GENERATORS, RandomState

_STATEFUL = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_CONTAINERS = (dict, list, set, deque)
_ATOMS = frozenset((str, int, float, bool, bytes, type(None)))
_CACHE = type(functools.lru_cache(lambda: None))
#: In the user's data, the search stops after so many members of one container, or objects in all.
_MAX_MEMBERS, _MAX_OBJECTS = 10_000, 200_000
#: IPython's history and the like.
_SHELLS = ("In", "Out", "_ih", "_oh", "_dh", "__builtins__")


def _is_a(value: object, kinds: Any) -> bool:
    """Like `isinstance`, but a lazy proxy is not woken."""
    return issubclass(type(value), kinds)


def _is_users(module: Any) -> bool:
    file, name = vars(module).get("__file__"), str(vars(module).get("__name__"))
    if name == "__main__":
        return True
    return isinstance(file, str) and not is_installed(file) and not name.startswith("nbprof")


def _has_state(kind: type) -> bool:
    """Whether to look into its objects. Threads, files and the shell must be left to themselves."""
    if issubclass(kind, (*_STATEFUL, nn.Parameter, SimpleNamespace, argparse.Namespace)):
        return True
    home = sys.modules.get(str(kind.__module__))
    if issubclass(kind, type | ModuleType | Tensor) or str(kind.__module__).startswith("nbprof"):
        return False
    if "DataLoaderIter" in kind.__name__:
        return False  # What it has read, or its workers have, cannot be put back.
    if home is None or _is_users(home):
        return True
    knows_torch = vars(home).get("torch") is torch or "Config" in kind.__name__
    return knows_torch or hasattr(kind, "state_dict") or dataclasses.is_dataclass(kind)


def _members(container: Any) -> list[Any]:
    """A container's contents as they are stored, with each key of a dictionary before its value."""
    if _is_a(container, dict):
        items = (
            container.items()
            if type(container).__name__ == "OrderedDict"
            else dict.items(container)
        )
        return [part for item in list(items) for part in item]
    base = next(kind for kind in (list, set, deque, tuple) if _is_a(container, kind))
    return list(base.__iter__(container))


def _refill(container: Any, members: list[Any]) -> None:
    now = _members(container)
    if len(now) == len(members) and all(a is b for a, b in zip(now, members, strict=True)):
        return
    container.clear()
    if _is_a(container, dict):
        for key, value in zip(members[::2], members[1::2], strict=True):
            container[key] = value
    else:
        (container.update if _is_a(container, set) else container.extend)(members)


class Snapshot:
    """`namespace` is a cell's or a script's, whose assignments are all taken back.

    `frames` are the user's running ones, innermost first. Their variables are taken back only from
    hollow values.
    """

    def __init__(self, namespace: dict[str, Any] | None, frames: list[FrameType]) -> None:
        self._has_state: Callable[[type], bool] = functools.cache(_has_state)
        self._seen: dict[int, Any] = {}
        self._random = RandomState()
        self._repairs: list[Callable[[], object]] = [self._random.restore]
        is_stateful: Any = functools.cache(lambda kind: issubclass(kind, _STATEFUL))
        everything = gc.get_objects()
        stateful = [x for x in everything if is_stateful(type(x))]
        self._caches = [(x, x.cache_info().misses) for x in everything if type(x) is _CACHE]
        del everything

        self._namespace = namespace
        spaces = [
            vars(m) for m in list(sys.modules.values()) if type(m) is ModuleType and _is_users(m)
        ]
        spaces += [frame.f_globals for frame in frames] + [namespace] * (namespace is not None)  # type: ignore[list-item]
        self._spaces = [(space, dict(space)) for space in {id(x): x for x in spaces}.values()]
        self._locals = [
            (frame, local_variables(frame))
            for frame in frames[:1]
            if frame.f_code.co_name != "<module>"
        ]
        self._seen |= {id(space): space for space in spaces}

        self._whole = self._remember(stateful, sys.maxsize)
        #: The tensors that models and optimizers hold.
        self.model_tensors = [x for x in self._seen.values() if _is_a(x, Tensor)]
        variables = (before for _, before in (*self._locals, *reversed(self._spaces)))
        values = [x for before in variables for name, x in before.items() if name not in _SHELLS]
        self._others = self._remember(values, _MAX_OBJECTS)

    def _walk(self, roots: Iterable[Any], seen: dict[int, Any], most: int) -> Iterator[Any]:
        """What the roots lead to, nearest first, short of the objects that are remembered."""
        pending = deque(roots)
        while pending and most:
            value = pending.popleft()
            kind = type(value)
            if kind in _ATOMS or id(value) in seen or id(value) in self._seen:
                continue
            seen[id(value)], most = value, most - 1
            yield value
            if issubclass(kind, dict):
                pending += list(islice(dict.values(value), _MAX_MEMBERS))
            elif issubclass(kind, (*_CONTAINERS, tuple)):
                pending += _members(value)[:_MAX_MEMBERS]
            if self._has_state(kind):
                with suppress(AttributeError):
                    pending.append(object.__getattribute__(value, "__dict__"))

    def _remember(self, roots: Iterable[Any], most: int) -> list[tuple[Any, list[Any]]]:
        saved = []
        for value in self._walk(roots, self._seen, most):
            if _is_a(value, _CONTAINERS):
                saved.append((value, _members(value)))
            elif _is_a(value, (nn.Module, nn.Parameter)):  # A lazy one changes its class.
                self._repairs.append(functools.partial(_set_class, value, type(value)))
            elif _is_a(value, GENERATORS):
                self._random.add(value)
            elif type(value) is np.random.Generator:
                self._random.add(value.bit_generator)
        return saved

    def _is_hollow(self, *values: Any) -> bool:
        """Whether any is, or holds, something that only the dry run could use."""
        found = self._walk(values, {}, _MAX_OBJECTS)
        return any(type(x) in (Hollow, AssumedFloat) or self._is_stub(x) for x in found)

    def _is_stub(self, value: Any) -> bool:
        """Whether it is a subclass's tensor from the run, whose contents were its stand-in's."""
        is_subclass = _is_a(value, Tensor) and type(value) is not Tensor
        return is_subclass and not nn.parameter.is_lazy(value) and not value.numel()

    def restore(self) -> None:
        """Call it when the run has ended. An object that refuses does not stop the others."""
        steps: list[Callable[[], object]] = [
            functools.partial(_refill, *saved) for saved in self._whole
        ]
        steps += [functools.partial(self._mend, *saved) for saved in self._others]
        steps += [functools.partial(self._mend_space, *saved) for saved in self._spaces]
        steps += [functools.partial(self._mend_locals, *saved) for saved in self._locals]
        steps += [functools.partial(self._mend_cache, *saved) for saved in self._caches]
        errors = []
        for step in (*steps, *self._repairs):
            try:
                step()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _mend(self, container: Any, members: list[Any]) -> None:
        now = _members(container)
        if len(now) == len(members) and all(a is b for a, b in zip(now, members, strict=True)):
            return
        if not _is_a(container, dict):
            old = set(map(id, members))
            if self._is_hollow(*(x for x in now if id(x) not in old)):
                _refill(container, members)
            return
        before = dict(zip(members[::2], members[1::2], strict=True))
        for key, value in zip(now[::2], now[1::2], strict=True):
            if value is not before.get(key) and self._is_hollow(value):
                if key in before:
                    container[key] = before[key]
                else:
                    del container[key]

    def _taken_back(self, now: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
        """The old values of the variables that have become hollow."""
        return {
            name: old
            for name, old in before.items()
            if now.get(name, old) is not old
            and type(old) is not Hollow
            and self._is_hollow(now[name])
        }

    def _mend_space(self, space: dict[str, Any], before: dict[str, Any]) -> None:
        if space is not self._namespace:
            space.update(self._taken_back(space, before))
            return
        for name in space.keys() - before.keys():
            if self._is_hollow(space[name]):
                del space[name]
        space.update(before)

    def _mend_locals(self, frame: FrameType, before: dict[str, Any]) -> None:
        if old := self._taken_back(local_variables(frame), before):
            frame.f_locals.update(old)
            if sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)

    def _mend_cache(self, cache: Any, misses: int) -> None:
        if cache.cache_info().misses != misses and self._is_hollow(*gc.get_referents(cache)):
            cache.cache_clear()


def _set_class(value: Any, kind: type) -> None:
    if type(value) is not kind:
        value.__class__ = kind
