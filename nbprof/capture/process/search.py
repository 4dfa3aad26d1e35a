"""Finds which of the user's variables lead to tensors and arrays, without running their code.

It is bounded in time and in size, and what it returns holds names and numbers alone.
"""

from __future__ import annotations

import gc
import sys
import time
import types
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nbprof.attribution.recording import HOST
from nbprof.capture.backend import held, torch_state
from nbprof.capture.backend.held import Block
from nbprof.capture.classes import container_lister, per_class
from nbprof.capture.python_stack import is_installed, local_variables
from nbprof.model import schema
from nbprof.model.memory import Holder

#: The search ends after this many objects or seconds, and sees this many items of a container.
MAX_OBJECTS, MAX_SECONDS, MAX_ITEMS = 300_000, 1.0, 50_000
#: A member is named instead of what holds it if it has this share of the bytes.
_MOST = 0.8
#: A name has no more steps than this, which a linked list would far exceed.
_NAMED_DEPTH = 8
_PLAIN = frozenset({str, int, float, bool, complex, type(None)})
#: Their objects lead to the whole process, or are nbprof's own.
_AVOIDED = frozenset({"IPython", "ipykernel", "marimo", "nbprof", "_pytest", "logging", "asyncio"})
#: A module's dicts whose entries are also its attributes.
_REGISTRIES = ("_modules", "_parameters", "_buffers")


class Place:
    """An object that was reached, as a step from the one before: a key, and its form in Python."""

    __slots__ = ("depth", "form", "key", "outer")

    def __init__(self, outer: Place | None, form: str, key: object) -> None:
        self.outer, self.form, self.key = outer, form, key
        self.depth: int = outer.depth + 1 if outer else 0

    def chain(self) -> list[Place]:
        """From the variable down to here, as far as each step can be written."""
        places: list[Place] = []
        place = self
        while place.outer is not None:
            if place.form:
                places.append(place)
            else:
                places.clear()
            place = place.outer
        return [place, *places[::-1]]


class Found(NamedTuple):
    place: Place
    block: Block
    #: Whether it is saved in the graph of the tensor at `place`.
    on_graph: bool = False
    #: Whether it is a NumPy array or bytes, which torch did not allocate.
    is_array: bool = False


class Search:
    """Each block is found once, by the first and shortest way to it. Drop it after use."""

    def __init__(self) -> None:
        # The objects are kept meanwhile, or a new one could be given the id of one that was seen.
        self._seen: dict[int, object] = {}
        self._blocks: set[int] = set()
        self._deadline = time.monotonic() + MAX_SECONDS
        #: Whether it reached one of its bounds.
        self.is_cut_short = False

    def follow(self, roots: Iterable[tuple[object, Any]]) -> list[Found]:
        """What these values, each with its name, keep alive and earlier ones do not."""
        pending = deque((Place(None, "{}", name), value) for name, value in roots)
        graphs: list[tuple[Place, Any]] = []
        with torch_state.unobserved():
            found = list(self._objects(pending, graphs, on_graph=False))
            for place, node in graphs:
                found += self._objects(self._saved(place, node), [], on_graph=True)
        return found

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        if len(self._seen) >= MAX_OBJECTS or time.monotonic() > self._deadline:
            self.is_cut_short = True
            return False
        self._seen[id(value)] = value
        return True

    def _objects(
        self, pending: deque[tuple[Place, Any]], graphs: list[tuple[Place, Any]], on_graph: bool
    ) -> Iterator[Found]:
        while pending:
            place, value = pending.popleft()
            if _is_avoided(cls := type(value)) or not self._is_new(value):
                continue
            if issubclass(cls, Tensor):
                yield from self._once(place, held.blocks_of(value), on_graph, is_array=False)
                if value.grad_fn is not None:
                    graphs.append((place, value.grad_fn))
            elif issubclass(cls, np.ndarray) and value.base is not None:
                pending.append((place, value.base))
            elif issubclass(cls, np.ndarray) or cls in (bytes, bytearray):
                size = value.nbytes if issubclass(cls, np.ndarray) else len(value)
                yield from self._once(place, [Block(HOST, id(value), size)], on_graph, True)
            else:
                members = list(islice(_members(value), MAX_ITEMS))
                self.is_cut_short |= len(members) == MAX_ITEMS
                is_last = on_graph or not place.form or place.depth == _NAMED_DEPTH
                pending += [
                    (place if is_last else Place(place, form, key), member)
                    for form, key, member in members[: MAX_OBJECTS - len(pending)]
                    if type(member) not in _PLAIN
                ]

    def _once(
        self, place: Place, blocks: list[Block], on_graph: bool, is_array: bool
    ) -> Iterator[Found]:
        for block in blocks:
            if block.size and block.key not in self._blocks:
                self._blocks.add(block.key)
                yield Found(place, block, on_graph, is_array)

    def _saved(self, place: Place, root: Any) -> deque[tuple[Place, Any]]:
        saved: deque[tuple[Place, Any]] = deque()
        nodes = [root]
        while nodes:
            if (node := nodes.pop()) is not None and self._is_new(node):
                saved += [(place, value) for value in held.saved_by(node) if value is not None]
                nodes += [operand for operand, _ in node.next_functions]
        return saved


@per_class
def _is_avoided(cls: type) -> bool:
    is_frame = cls is types.FrameType  # It leads to all of its callers.
    return is_frame or str(cls.__module__).partition(".")[0] in _AVOIDED


def _attributes(names: Any) -> Iterator[tuple[str, object, Any]]:
    for name, member in list(names.items()):
        if name in _REGISTRIES and isinstance(member, dict):
            yield from _attributes(member)
        elif type(name) is str and name.isdecimal():
            yield "[{}]", name, member
        elif type(name) is str and not name.startswith("__"):
            yield ".{}" if name.isidentifier() else "[{!r}]", name, member


def _members(value: Any) -> Iterator[tuple[str, object, Any]]:
    """Each member's form, key and value. The form is empty if it cannot be written."""
    cls = type(value)
    if lister := container_lister(cls):
        # Another thread may be adding to it, and a copy is made in one go.
        is_dict = issubclass(cls, dict)
        for key, member in list(islice(lister(value), MAX_ITEMS)):
            yield ("[{!r}]", key, member) if type(key) in (str, int) else ("", None, member)
            if is_dict and type(key) not in _PLAIN:
                yield "", None, key
    elif cls is types.TracebackType:
        if value.tb_frame.f_code.co_name != "<module>":
            yield from (("", None, member) for member in local_variables(value.tb_frame).values())
        yield "", None, value.tb_next
    elif cls is types.FunctionType:
        yield from (("", None, member) for member in (value.__closure__, value.__defaults__))
    elif issubclass(cls, types.ModuleType | type):
        if _is_users(value):
            yield from _attributes(vars(value))
    else:
        if cls.__dictoffset__ and not issubclass(cls, types.MethodType):
            yield from _attributes(object.__getattribute__(value, "__dict__"))
        # Such as a deque's items, slots, a closure's cell, or an exception's traceback.
        yield from (("", None, member) for member in gc.get_referents(value)[:MAX_ITEMS])


def _is_users(value: Any) -> bool:
    """Whether a module, or a class, is the user's own."""
    is_class = issubclass(type(value), type)
    module = sys.modules.get(value.__module__) if is_class else value
    if type(module) is not types.ModuleType:
        return False
    name, file = vars(module).get("__name__", ""), vars(module).get("__file__")
    if name == "__main__":
        return is_class
    return bool(file and not is_installed(file) and name.partition(".")[0] not in _AVOIDED)


def holders(found: Iterable[Found]) -> list[Holder]:
    """For each variable and device, the deepest member with nearly all of it. Largest first."""
    groups: dict[tuple[Place, bool], list[tuple[list[Place], Found]]] = defaultdict(list)
    for one in found:
        chain = one.place.chain()
        groups[chain[0], one.block.device != HOST].append((chain, one))
    named = []
    for (_, on_device), group in groups.items():
        total, depth = sum(one.block.size for _, one in group), 1
        while True:
            sizes: Counter[Place] = Counter()
            for chain, one in group:
                if len(chain) > depth:
                    sizes[chain[depth]] += one.block.size
            member, size = max(sizes.items(), key=lambda pair: pair[1], default=(None, 0))
            if size < _MOST * total:
                break
            group = [pair for pair in group if pair[0][depth : depth + 1] == [member]]
            depth += 1
        named.append(
            Holder(
                name="".join(step.form.format(step.key) for step in group[0][0][:depth]),
                device=schema.DEVICES[on_device],
                bytes=float(sum(one.block.size for _, one in group)),
                graph_bytes=float(sum(one.block.size for _, one in group if one.on_graph)),
            )
        )
    return sorted(named, key=lambda holder: -holder.bytes)
