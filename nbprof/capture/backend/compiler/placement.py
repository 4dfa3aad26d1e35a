"""Which nodes of dynamo's graph each of Inductor's launches computes, forward and backward.

A call of one of torch's operators, such as a matrix product, is an anchor: it has one node, which
its comment or its operands tell. A generated kernel has the nodes that lie between the anchors
round it. Where the evidence leaves a choice, a launch gets every candidate.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from nbprof.capture.backend.compiler import flow
from nbprof.capture.backend.compiler.flow import Nodes, bits, members, narrowed, union
from nbprof.capture.backend.compiler.generated import Launch, Program
from nbprof.capture.backend.compiler.traced import Traced, Work

# Draws the seeds for all of a graph's random numbers, though its comment names only the first.
_SEEDS = "aten.randint.low_out"
_PRODUCT = re.compile(r"mm(_|$)|conv(?!ert)|(?<![a-z])q?linear")
# What else in dynamo's graph is made of products.
_HAS_PRODUCTS = re.compile(r"matmul|einsum|tensordot|attention|transformer|lstm|gru|rnn")


class Placement:
    """`forward` has the nodes of each forward launch, and `backward` gives the same for its own."""

    def __init__(self, traced: Traced, program: Program) -> None:
        self._traced, self._program = traced, program
        nodes = traced.nodes
        self._order = range(len(nodes))
        self._inputs_of = [node.inputs for node in nodes]
        self._users_of: list[list[int]] = [[] for _ in nodes]
        self._named: dict[str, Nodes] = defaultdict(int)
        for index, node in enumerate(nodes):
            self._named[node.name] |= 1 << index
            for source in node.inputs:
                self._users_of[source].append(index)
        self._computing, self._views = (
            bits(index for index in self._order if nodes[index].work is work)
            for work in (Work.COMPUTES, Work.VIEW)
        )
        self._parameters = bits(index for index in self._order if nodes[index].is_parameter)
        self._consumers = flow.reach(self._users_of, self._order[::-1], self._computing)
        # Freezing and tensor subclasses change the inputs, so that their positions say nothing.
        self._in_step = len(traced.inputs) == len(program.inputs)
        self._inputs = {
            buffer: 1 << traced.inputs[buffer] if self._in_step else bits(traced.inputs)
            for buffer in range(len(program.inputs))
        }
        self._anchors = self._anchors_by_name(program, self._inputs)
        results = _by_buffer(program.results, traced.outputs)
        self.forward = self._place(program, self._anchors, self._inputs, results, self._inputs)

    def backward(self, program: Program) -> list[Nodes]:
        """The nodes whose gradients each launch computes, or whose values it computes again."""
        saved = self._saved(program)
        inputs = {
            here: self._inputs[there] for here, there in saved.items() if there in self._inputs
        }
        tangents = {
            buffer: bits(self._traced.outputs)
            for buffer, name in enumerate(program.inputs)
            if name.startswith("tangents")
        }
        in_step = len(program.results) == len(self._traced.inputs)
        gradients = _by_buffer(program.results, self._traced.inputs if in_step else ())
        flowing = flow.feeding(program, [0] * len(program.launches), tangents)
        repeats = [
            0 if flows else anchor
            for flows, anchor in zip(flowing, self._anchors_by_name(program, inputs), strict=True)
        ]
        anchors = self._anchors_by_operand(program, flowing, repeats, saved, gradients)
        placed = self._place(program, anchors, tangents, gradients, inputs | gradients, back=True)
        every = [anchor or repeat for anchor, repeat in zip(anchors, repeats, strict=True)]
        repeated = self._place(program, every, inputs, {}, inputs, in_order=False)
        return [a if flows else b for flows, a, b in zip(flowing, placed, repeated, strict=True)]

    def _saved(self, program: Program) -> dict[int, int]:
        """The forward's buffer behind each of the backward's inputs.

        They are the forward's last results. It returns sizes after tensors, and they come first.
        """
        count = sum(not re.match(r"tangents|bwd_", name) for name in program.inputs)
        kept = list(self._program.results[len(self._program.results) - count :])
        sizes = sum(buffer is None or buffer in self._program.sizes for buffer in kept)
        tensors = enumerate(kept[: count - sizes], sizes)
        return {here: there for here, there in tensors if there is not None}

    def _users(self, inputs: Nodes) -> Nodes:
        """The nodes that compute with these inputs of the graph, or with views of them."""
        if not self._in_step:
            return 0
        return union(self._consumers[node] for node in members(inputs)) & self._computing

    def _anchors_by_name(self, program: Program, inputs: Mapping[int, Nodes]) -> list[Nodes]:
        anchors: list[Nodes] = []
        latest: dict[int, Nodes] = defaultdict(int)
        for launch in program.launches:
            floor = max((latest[buffer] for buffer in launch.reads), default=0)
            anchors.append(0 if launch.is_generated else self._anchor(launch, inputs, floor))
            latest.update(dict.fromkeys(launch.writes, max(floor, anchors[-1])))
        return anchors

    def _anchor(self, launch: Launch, inputs: Mapping[int, Nodes], floor: Nodes) -> Nodes:
        """The node of an operator's call. It is not before `floor`, which feeds it."""
        # The comment also names what leads up to the call, and omits a call that Inductor rewrote.
        named = [self._named.get(name, 0) for name in launch.sources]
        weights = union(inputs.get(buffer, 0) for buffer in launch.reads) & self._parameters
        candidates = narrowed(self._users(weights), union(named))
        if candidates.bit_count() == 1:
            return candidates
        if not named or not named[-1] or launch.name == _SEEDS:
            return 0
        if named[-1].bit_count() > 1:  # Each subgraph has names of its own.
            later = narrowed(narrowed(named[-1], candidates), -floor)
            return later & -later & self._computing
        node = max(nodes for nodes in named if nodes.bit_count() == 1) & self._computing
        return self._from_product(node, floor) if node and _family(launch) == "product" else node

    def _from_product(self, last: Nodes, floor: Nodes) -> Nodes:
        """A product's call that is named after what follows it, such as a ReLU, does that too."""
        nodes, index = last, last.bit_length() - 1
        while True:
            node = self._traced.nodes[index]
            if _PRODUCT.search(node.function) or _HAS_PRODUCTS.search(node.function):
                return nodes & self._computing
            operations = [n for n in node.inputs if self._traced.nodes[n].function]
            if (index := max(operations, default=-1)) < floor.bit_length():
                return 0
            nodes |= 1 << index

    def _anchors_by_operand(
        self,
        program: Program,
        flowing: Sequence[Nodes],
        repeats: Sequence[Nodes],
        saved: Mapping[int, int],
        gradients: Mapping[int, Nodes],
    ) -> list[Nodes]:
        """A backward operator reads what its forward read, or writes the gradient of that."""
        family: dict[str, Nodes] = defaultdict(int)
        for launch, anchor in zip(self._program.launches, self._anchors, strict=True):
            family[_family(launch)] |= anchor
        forward_readers = _readers(self._program, self._anchors)
        readers = _readers(program, repeats)
        readers.update({here: forward_readers[there] for here, there in saved.items()})

        kin = [
            family[_family(launch)] if flows and not launch.is_generated else 0
            for launch, flows in zip(program.launches, flowing, strict=True)
        ]
        anchors = []
        for launch, possible in zip(program.launches, kin, strict=True):
            evidence = [readers[buffer] for buffer in launch.reads]
            evidence += [self._users(gradients.get(buffer, 0)) for buffer in launch.writes]
            votes = Counter(node for nodes in evidence for node in members(nodes & possible))
            most = max(votes.values(), default=0)
            anchors.append(bits(node for node, count in votes.items() if count == most))

        # Layers that share an input differ in the gradient that their two products both read.
        sure = _readers(program, [anchor * (anchor.bit_count() == 1) for anchor in anchors])
        leads_to = flow.fed(program, [0] * len(anchors), gradients)
        for number, launch in enumerate(program.launches):
            if kin[number] and anchors[number].bit_count() != 1:
                twins = union(sure[buffer] for buffer in launch.reads if buffer not in saved)
                choice = narrowed(anchors[number], twins) or twins & kin[number]
                anchors[number] = narrowed(choice, self._users(leads_to[number]))
        return anchors

    def _place(
        self,
        program: Program,
        anchors: Sequence[Nodes],
        starts: Mapping[int, Nodes],
        ends: Mapping[int, Nodes],
        inputs: Mapping[int, Nodes],
        *,
        back: bool = False,
        in_order: bool = True,
    ) -> list[Nodes]:
        """Each launch's nodes. `starts`, `ends` and `inputs` give the nodes of some buffers."""
        before, after, order = self._inputs_of, self._users_of, self._order
        if back:
            before, after, order = after, before, order[::-1]  # type: ignore[assignment]
        stops = union(anchors)
        onward, earlier = flow.reach(after, order[::-1], stops), flow.reach(before, order, stops)
        # These, such as a mask, are computed from none of the graph's inputs.
        constant = ~union(onward[n] for n in members(stops | bits(self._traced.inputs)))
        # Attention can be several launches with kernels between them. A layer with weights that is
        # on both sides of a kernel has only had its weights' gradient put off.
        composite = union(a for a in anchors if a.bit_count() == 1) & ~self._users(self._parameters)
        waiting = flow.pending(anchors, composite, before, after, order)
        placed: list[Nodes] = []
        last_resort: dict[int, Nodes] = {}
        for launch, anchor, above, below, pending in zip(
            program.launches,
            anchors,
            flow.feeding(program, anchors, starts),
            flow.fed(program, anchors, ends),
            waiting if in_order else [-1] * len(anchors),
            strict=True,
        ):
            if anchor or launch.name == _SEEDS:
                placed.append(anchor)
                continue
            between = pending & ~stops
            between &= above | union(onward[n] for n in members(above)) or constant * in_order
            between &= below | union(earlier[n] for n in members(below)) or -in_order
            if not back:
                between = narrowed(between, union(self._named.get(n, 0) for n in launch.sources))
            nodes = between & self._computing | above & below & composite
            touched = union(inputs.get(buffer, 0) for buffer in launch.reads | launch.writes)
            for parameter in members(touched & self._parameters):
                if not (users := self._users(1 << parameter)) & nodes:
                    nodes |= narrowed(users, above | below)
            placed.append(nodes or between & self._views)
            last_resort[len(placed) - 1] = above & stops

        # What is left prepares a buffer for a later launch, such as by zeroing or reordering it.
        next_use: dict[int, Nodes] = defaultdict(int)
        for number, launch in reversed(list(enumerate(program.launches))):
            if number in last_resort and not placed[number]:
                served = union(next_use[buffer] for buffer in launch.writes)
                placed[number] = served or last_resort[number]
            next_use.update(dict.fromkeys(launch.reads | launch.writes, placed[number]))
        return placed


def _by_buffer(buffers: Sequence[int | None], nodes: Sequence[int]) -> dict[int, Nodes]:
    found: dict[int, Nodes] = defaultdict(int)
    for buffer, node in zip(buffers, nodes, strict=False):
        if buffer is not None:
            found[buffer] |= 1 << node
    return dict(found)


def _readers(program: Program, anchors: Sequence[Nodes]) -> dict[int, Nodes]:
    readers: dict[int, Nodes] = defaultdict(int)
    for launch, anchor in zip(program.launches, anchors, strict=True):
        for buffer in launch.reads:
            readers[buffer] |= anchor
    return readers


def _family(launch: Launch) -> str:
    """A name that an operator shares with those that compute its gradients."""
    name = launch.name.removeprefix("torch.ops.").partition(".")[2].partition(".")[0]
    return "product" if _PRODUCT.search(name) else name.replace("_backward", "")
