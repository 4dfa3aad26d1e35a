"""Pairing the rows of two profiles by what they are, and where under the model."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbprof.attribution.recording import Floats
from nbprof.comparison.sequence import Traits, line_up
from nbprof.model import schema
from nbprof.model.data import ProfileData
from nbprof.model.tree import unused_path
from nbprof.ui.layer_settings import settings_of

#: Classes that only wrap a model, and the attribute that holds it.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}

#: A name that only tells a place: an index in a container, or a trace's count of a class.
_PLACE = re.compile(r"(?:[A-Z]\w*_)?\d+")
#: How much it says that two layers share each of their `traits`.
_WEIGHTS = (4, 4, 1, 1)
_NAME = re.compile(r"\w+")


class _Build(NamedTuple):
    type: str
    params: float
    #: The names of its children.
    steps: frozenset[str]


@dataclass(eq=False)
class _Node:
    index: int
    path: str
    name: str
    type: str
    kind: str
    params: float
    #: What the path adds to the parent's.
    step: str
    #: The module's `extra_repr`, and the shapes of its input and output.
    settings: str
    shapes: tuple[str, str]
    #: Equal for modules of one class and configuration, down to their leaves.
    design: int = 0
    children: list[_Node] = field(default_factory=list)
    #: The rows that this row stands for as well: a wrapped model, or models that were left out.
    absorbed: list[int] = field(default_factory=list)
    #: The rows that were its children, and now stand beside it.
    lifted: list[int] = field(default_factory=list)
    #: For the root, the models that were left out, and the rows of those that were kept.
    left_out: list[str] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)

    def subtree(self) -> Iterator[_Node]:
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)

    @cached_property
    def build(self) -> _Build:
        core = self.core()
        return _Build(core.type, core.params, frozenset(child.step for child in core.children))

    def traits(self) -> Traits:
        core = self.core()
        return core.type, core.design, *self.shapes

    def wrapped(self) -> _Node | None:
        step = WRAPPERS.get(self.type)
        return next((child for child in self.children if child.step == step), None)

    def core(self) -> _Node:
        inner = self.wrapped()
        return inner.core() if inner else self

    def absorb(self, inner: _Node) -> None:
        self.children = inner.children + [child for child in self.children if child is not inner]
        self.type = inner.type
        self.absorbed.append(inner.index)

    def functions(self) -> list[_Node]:
        """The compiled functions among its children that have rows inside."""
        return [child for child in self.children if child.type == "function" and child.children]

    def lift_out_of_functions(self) -> None:
        for function in self.functions():
            at = self.children.index(function)
            self.children[at:at] = function.children
            function.lifted, function.children = [child.index for child in function.children], []


_Pair = tuple[_Node | None, _Node | None]


class _Row(NamedTuple):
    path: str
    parent: str | None
    name: str
    depth: int
    type: str
    kind: str


class Side:
    """One profile's figures, in the row order of the comparison."""

    def __init__(self, profile: ProfileData, nodes: list[_Node | None]) -> None:
        self.profile = profile
        self.present = np.array([node is not None for node in nodes])
        #: Each row's class. A wrapper that only this side has goes by the model inside it.
        self.types = [node.type if node else None for node in nodes]
        self._rows = np.array([node.index if node else 0 for node in nodes])
        self._absorbed = [
            (at, index) for at, node in enumerate(nodes) if node for index in node.absorbed
        ]
        root = nodes[0]
        assert root is not None
        #: The models that count for the root, because the other side did not follow them.
        self.left_out, self._kept = root.left_out, root.kept
        self._lifted = [(at, node.lifted) for at, node in enumerate(nodes) if node and node.lifted]

    def values(self, metric: str) -> Floats:
        """The table's figure for each row; NaN where this side has no such row."""
        return self._arrange(self.profile.df[metric].to_numpy(float), metric)

    def samples(self, metric: str) -> Floats:
        """Each run's figures, as runs by rows. A profile without repeats gives one run."""
        runs = self.profile.runs
        if runs.empty:
            return self.values(metric)[None]
        table = runs.pivot(index="run", columns="path", values=metric).dropna(how="all")
        return self._arrange(table.reindex(columns=self.profile.df["path"]).to_numpy(float), metric)

    def texts(self, column: pd.Series[str]) -> list[str | None]:
        """A text column of the profile's table or details, with None where there is no text."""
        cells = column.tolist() or [""] * len(self.profile.df)
        return [
            cells[row] if present and isinstance(cells[row], str) and cells[row] else None
            for row, present in zip(self._rows, self.present, strict=True)
        ]

    def or_zero(self, values: Floats) -> Floats:
        """Count a row that this side lacks as 0, provided that the figure was measured at all."""
        return np.where(self.present | np.isnan(values).all(), values, 0.0)

    def _arrange(self, values: Floats, metric: str) -> Floats:
        arranged = np.where(self.present, values[..., self._rows], np.nan)
        column = schema.COLUMNS[metric]
        # A wrapper and its model are one call, but each has time of its own.
        if column.rollup is schema.Rollup.OWN and column.unit != "calls":
            for at, index in self._absorbed:
                arranged[..., at] += values[..., index]
        if column.rollup in (schema.Rollup.SUM, schema.Rollup.WHOLE):
            for at, indexes in self._lifted:
                arranged[..., at] = (arranged[..., at] - values[..., indexes].sum(-1)).clip(0)
        if self.left_out and metric in ("params", "param_bytes"):
            arranged[..., 0] = np.minimum(arranged[..., 0], values[..., self._kept].sum(-1))
        return arranged


def align(before: ProfileData, after: ProfileData) -> tuple[pd.DataFrame, Side, Side]:
    """Lay both trees over each other. Returns the rows' identity columns and the two sides.

    A wrapper that only one side has becomes one row with the model inside it. The models in a
    compiled function that only one side has stand beside it, as they do on the other side.
    """
    taken = set(after.df["path"])
    rows: list[_Row] = []
    pairs: list[_Pair] = []
    settings = settings_of(before), settings_of(after)
    # Settings that only one side has a record of would make every layer look changed.
    known = all(texts is not None for texts in settings)
    roots = (
        _tree(before, settings[0] if known else None),
        _tree(after, settings[1] if known else None),
    )
    if not all(root.functions() for root in roots):
        for root in roots:
            root.lift_out_of_functions()
    limited = before.summary.given_models, after.summary.given_models
    chosen: dict[_Node, _Node] = {}
    if limited == (False, True):
        chosen = _limit_alike(roots[0], roots[1])
    elif limited == (True, False):
        chosen = {new: old for old, new in _limit_alike(roots[1], roots[0]).items()}
    stack: list[tuple[_Pair, str | None, int]] = [(roots, None, 0)]
    while stack:
        (old, new), parent, depth = stack.pop()
        if old and new:
            _unwrap(old, new)
        node = new or old
        assert node is not None
        path, name = node.path, node.name
        if new is None:
            path = f"{parent}.{node.step}" if depth > 1 and node.path != node.step else node.path
            if path in taken:  # Another layer has its place now.
                path, name = unused_path(f"{path} (before)", taken), f"{name} (before)"
            taken.add(path)
        rows.append(_Row(path, parent, name, depth, node.type, node.kind))
        pairs.append((old, new))
        olds, news = old.children if old else [], new.children if new else []
        if olds or news:
            below = _pair_up(olds, news, depth == 0, chosen if depth == 0 else {})
            stack += [(pair, path, depth + 1) for pair in reversed(below)]
    frame = pd.DataFrame(rows)
    return frame, Side(before, [old for old, _ in pairs]), Side(after, [new for _, new in pairs])


def _tree(profile: ProfileData, settings: list[str] | None) -> _Node:
    columns = (profile.df[key].tolist() for key in ("path", "parent", "name", "type", "kind"))
    params = profile.df["params"].fillna(0).tolist()
    settings = settings or [""] * len(params)
    inputs, outputs = (
        profile.df[f"{end}_shapes"].fillna("").tolist() for end in ("input", "output")
    )
    nodes: dict[str, _Node] = {}
    for index, (path, parent, name, type_, kind) in enumerate(zip(*columns, strict=True)):
        step = path.removeprefix(f"{parent}.")
        shapes = inputs[index], outputs[index]
        nodes[path] = _Node(
            index, path, name, type_, kind, params[index], step, settings[index], shapes
        )
        if index:
            nodes[parent].children.append(nodes[path])
    for node in reversed(nodes.values()):
        below = (child.design for child in node.children)
        node.design = hash((node.type, node.settings, node.params, *below))
    return nodes[schema.ROOT]


def _limit_alike(root: _Node, limited: _Node) -> dict[_Node, _Node]:
    """Keep under `root` only the counterparts of the models that the other side was limited to.

    That side counted any other model for its root, so this one must too. A counterpart may lie
    inside a model, as `old.encoder` does. Returns them, by the models that they stand for.
    """
    models = [node for node in root.children if _is_model(node) and node.type != "function"]
    free = [node for model in models for node in model.subtree() if _is_model(node)]
    counterparts: dict[_Node, _Node] = {}
    wanted = [node for node in limited.children if _is_model(node) and node.type != "function"]

    def likeness(model: _Node, node: _Node) -> tuple[float, ...]:
        # Without the variable's name, `new.layers[1]` and `old.layers.1` are the same place.
        in_place = _NAME.findall(model.path)[1:] == _NAME.findall(node.path)[1:]
        score = _likeness(model, node)
        # A model with weights is not taken for a loss, however little else is left.
        plausible = (in_place and bool(model.params) == bool(node.params)) or score >= 3
        return plausible, node.path == model.path, in_place, score, node.params

    for _ in range(len(wanted)):
        scored = [(likeness(model, node), model, node) for model in wanted for node in free]
        best = max(scored, key=lambda entry: entry[0], default=None)
        if best is None or not best[0][0]:
            break
        _, model, counterpart = best
        counterparts[model] = counterpart
        wanted.remove(model)
        inside = set(counterpart.subtree())
        free = [node for node in free if node not in inside and counterpart not in node.subtree()]

    kept = {node for counterpart in counterparts.values() for node in counterpart.subtree()}
    root.absorbed += [n.index for model in models for n in model.subtree() if n not in kept]
    root.left_out = [model.path for model in models if model not in kept]
    root.kept = [node.index for node in counterparts.values()]
    root.children = [*counterparts.values(), *(n for n in root.children if n not in models)]
    return counterparts


def _unwrap(old: _Node, new: _Node) -> None:
    while old.type != new.type:
        if inner := new.wrapped():
            new.absorb(inner)
        elif inner := old.wrapped():
            old.absorb(inner)
        else:
            return


def _pair_up(
    olds: list[_Node], news: list[_Node], top_level: bool, chosen: dict[_Node, _Node]
) -> list[_Pair]:
    """Pair siblings in the order of `news`, with each removed row after its old neighbour.

    `chosen` has the old partners of the new rows that are paired already.
    """
    partner = dict(chosen)

    def unpaired() -> tuple[list[_Node], list[_Node]]:
        used = set(partner.values())
        return [n for n in olds if n not in used], [n for n in news if n not in partner]

    def pair_by(key: Callable[[_Node], Hashable]) -> None:
        waiting: dict[Hashable, deque[_Node]] = defaultdict(deque)
        left, right = unpaired()
        for old in left:
            waiting[key(old)].append(old)
        for new in right:
            if queue := waiting.get(key(new)):
                partner[new] = queue.popleft()

    if not top_level:
        # A name that the author chose says what a layer is. The others line up as in a diff.
        pair_by(lambda node: node if _is_numbered(node) else node.step)
        left, right = (list(filter(_is_model, nodes)) for nodes in unpaired())
        for i, j in line_up([n.traits() for n in left], [n.traits() for n in right], _WEIGHTS):
            was, now = left[i], right[j]
            if (_is_numbered(was) and _is_numbered(now)) or was.traits() == now.traits():
                partner[now] = was
    else:
        # A model's own name is that of a variable, so it is only a hint.
        pair_by(lambda node: (node.path, node.core().type if _is_model(node) else node.kind))
        pair_by(lambda node: node.build if _is_model(node) else node)
        left, right = (list(filter(_is_model, nodes)) for nodes in unpaired())
        alone = sum(map(_is_model, olds)) == sum(map(_is_model, news)) == 1
        partner.update(_likeliest(left, right, alone))

    removed: dict[_Node | None, list[_Pair]] = defaultdict(list)
    used, neighbour = set(partner.values()), None
    for old in olds:
        if old in used:
            neighbour = old
        else:
            removed[neighbour].append((old, None))
    pairs = removed[None]
    for new in news:
        pairs.append((partner.get(new), new))
        if new in partner:
            pairs += removed[partner[new]]
    return pairs


def _is_model(node: _Node) -> bool:
    return node.kind in schema.MODULE_KINDS


def _is_numbered(node: _Node) -> bool:
    return _is_model(node) and _PLACE.fullmatch(node.step) is not None


def _likeness(old: _Node, new: _Node) -> float:
    """From 0 for two models with nothing in common to 6."""
    was, now = old.build, new.build
    shared = len(was.steps & now.steps) / max(len(was.steps | now.steps), 1)
    same_size = was.params == now.params > 0
    return 2 * (old.path == new.path) + 2 * shared + (was.type == now.type) + same_size


def _likeliest(olds: list[_Node], news: list[_Node], alone: bool) -> Iterator[tuple[_Node, _Node]]:
    """Pair models that differ in name or build, the most alike first, as (new, old)."""
    scored = [(alone + _likeness(old, new), old, new) for old in olds for new in news]
    used: set[_Node] = set()
    for score, old, new in sorted(scored, key=lambda entry: -entry[0]):
        if score >= 1 and used.isdisjoint((old, new)):
            used.update((old, new))
            yield new, old
