"""Stands in for the kernels and the allocators while a dry run lasts."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nbprof.capture import clock
from nbprof.capture.backend.dry import by_value, hollow, plans, scratch, values
from nbprof.capture.backend.dry.hollow import Hollow, Layout, block_of, kind_of, mapped
from nbprof.capture.backend.dry.ledger import Block, Ledger, Operation
from nbprof.errors import ProfileError

aten = torch.ops.aten
_native: Any = torch._C
_COPIES = ("aten::copy_", "aten::_foreach_copy_", "aten::_to_copy")
_LIFTS = (aten.lift_fresh.default, aten.lift_fresh_copy.default)
#: The most bytes of assumed values that Python code can be handed at once.
_MAX_READ_BYTES = 2**28


class _ThreadState(threading.local):
    #: Whether the thread's code runs dry at this moment.
    is_dry = False
    #: The kind of device of the model that is running, if it has been put there.
    placed_on: str | None = None
    in_module = False


class Machine:
    """No tensor of the user's is ever passed to a kernel: each has a hollow stand-in.

    `target` is the kind of device on which models count. `assume` is called with what was guessed.
    """

    def __init__(self, target: str, assume: Callable[..., None]) -> None:
        self.target, self.assume = target, assume
        self.ledger = Ledger()
        self.thread = _ThreadState()
        #: The ids of the tensors that count as being on `target` from the start.
        self.residents: set[int] = set()
        #: Closed at the end, to put back what could not be kept from changing.
        self.repairs = ExitStack()
        self._stand_ins: dict[int, Hollow] = {}
        self._bases: weakref.WeakKeyDictionary[Any, Hollow] = weakref.WeakKeyDictionary()
        self._exposed: set[int] = set()

    @property
    def is_dry(self) -> bool:
        return self.thread.is_dry and self.ledger.is_open

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Run the block for real."""
        before, self.thread.is_dry = self.thread.is_dry, False
        try:
            yield
        finally:
            self.thread.is_dry = before

    # Tensors

    def empty(self, shape: Any, dtype: torch.dtype, device: str) -> Hollow:
        with self.suspended(), _native.DisableTorchFunction():
            layout = Layout.of(torch.empty(shape, dtype=dtype, device="meta"))
            return hollow.allocated(layout, Block(self.ledger, layout.storage_bytes, device))

    def adopt(self, tensor: Tensor, device: str, *, is_older: bool = False) -> Hollow:
        """A hollow tensor with a block of its own, which can read the values of a real one."""
        with self.suspended(), _native.DisableTorchFunction():
            _check_ordinary(tensor)
            if isinstance(tensor, Hollow):
                layout, contents = Layout.of(tensor, block_of(tensor).size), None
            else:
                layout, contents = Layout.of(tensor), _contents(tensor)
            block = Block(self.ledger, layout.storage_bytes, device, is_older=is_older)
            block.values, block.is_borrowed = contents, True
            return hollow.allocated(layout, block)

    def stand_in(self, tensor: Any) -> Any:
        """The hollow tensor to which all happens that the code does to this one."""
        if type(tensor) is Hollow and tensor.ledger is self.ledger:
            return tensor
        if (found := self._stand_ins.get(id(tensor))) is not None:
            return found
        if _native._functorch.is_functorch_wrapped_tensor(tensor):
            return tensor
        with self.suspended(), _native.DisableTorchFunction(), _native._InferenceMode(False):
            made = self._older(tensor)
            made.requires_grad_(tensor.requires_grad)
            self.bind(tensor, made)
            if tensor.is_leaf and tensor.requires_grad:
                if tensor.grad is not None:
                    if id(tensor) in self.residents:
                        self.residents.add(id(tensor.grad))
                    made.grad = self.stand_in(tensor.grad)
                for name in hollow.HOOKS:
                    if hooks := getattr(tensor, name):
                        setattr(made, name, _for_originals(hooks))
        return made

    def _older(self, tensor: Tensor) -> Hollow:
        _check_ordinary(tensor)
        if (base := self._bases.get(storage := tensor.untyped_storage())) is None:
            is_resident = tensor.is_meta or id(tensor) in self.residents
            device = self.target if is_resident and tensor.is_cpu | tensor.is_meta else None
            base = self.adopt(tensor, device or kind_of(tensor.device), is_older=True)
            self._bases[storage] = base
        return hollow.view_of(base, Layout.of(tensor))

    def bind(self, tensor: Tensor, stand_in: Hollow) -> None:
        """Let `stand_in` stand in for `tensor`, for as long as that lives."""
        stand_ins, key = self._stand_ins, id(tensor)
        stand_ins[key] = stand_in
        vars(stand_in)["original"] = weakref.ref(tensor, lambda _: stand_ins.pop(key, None))

    def read(self, tensor: Hollow) -> tuple[Tensor, bool]:
        """Real values for Python code, and whether they are assumed."""
        with self.suspended(), _native.DisableTorchFunction():
            found = values.known(tensor := self.stand_in(tensor))
            is_assumed = found is None or block_of(tensor).is_assumed
            if found is None and tensor.nbytes > _MAX_READ_BYTES:
                raise ProfileError(
                    f"A dry run cannot hand Python the values of a tensor of shape "
                    f"{tuple(tensor.shape)}: they were not computed, and are too many to make up."
                )
            found = values.assumed(tensor) if found is None else found
            if is_assumed:
                is_branch = tensor.dtype is torch.bool and tensor.numel() == 1
                self.assume(*(("branch", found.item()) if is_branch else ("value",)))
        return found, is_assumed

    def locate(self, tensor: Tensor) -> tuple[Tensor, Block] | None:
        """What a tensor is in the run, and its block, for `storage.imagined`."""
        try:
            found = self.stand_in(tensor)
        except ProfileError:
            return None
        return (found, block_of(found)) if isinstance(found, Hollow) else None

    def close(self) -> None:
        """Let go of the stand-ins. The run has ended, and its figures have been read."""
        self._stand_ins.clear()
        self._bases.clear()
        self.repairs.close()

    # Operators

    def dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Do all that the operator does, but compute and allocate."""
        if not isinstance(op, torch._ops.OpOverload):
            raise ProfileError(f"A dry run cannot go on at {op.name()}, which must be compiled.")
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        with _native.DisableTorchFunction():
            if plans.traits(op).is_composite:
                with Operators(self):
                    return op._op_dk(plans.COMPOSITE, *args, **kwargs)
            with self.suspended():
                if op in _LIFTS and not isinstance(args[0], Hollow):
                    # What `from_numpy` wraps is not torch's memory.
                    is_older = not args[0].untyped_storage().resizable()
                    return self.adopt(args[0], kind_of(args[0].device), is_older=is_older)
                args = mapped(args, self._operand)
                if kwargs:
                    kwargs = {k: mapped(x, self._operand) for k, x in kwargs.items()}
                    kwargs.pop("pin_memory", None)
                    if "generator" in kwargs:
                        kwargs["generator"] = None
                if rule := by_value.RULES.get(op):
                    return rule(self, op, *args)
                return self.run(op, args, kwargs)

    def _operand(self, tensor: Tensor) -> Any:
        found = self.stand_in(tensor)
        if found is not tensor and id(tensor) not in self._exposed:
            # It came by way of C++, as in TorchScript, so autograd counts any write to it.
            self._exposed.add(id(tensor))
            if not tensor.is_inference() and tensor.numel() > 0:
                preserved = torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined]
                self.repairs.enter_context(preserved)
        return found

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`dispatch`, for an operator whose tensors are all hollow, and that has no rule."""
        start, inputs = clock.now(), list[Hollow]()

        def layout(tensor: Hollow) -> Layout:
            inputs.append(tensor)
            return Layout.of(tensor, block_of(tensor).size)

        shaped = mapped(args, layout)
        options = {name: mapped(value, layout) for name, value in kwargs.items()}
        name, device = plans.traits(op).name, self._device(op, inputs, kwargs.get("device"))
        try:
            plan = plans.plan(op, shaped, options, device)
        except RuntimeError as error:
            by_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
            lacks_kernel = (
                isinstance(error, NotImplementedError)
                or "FakeTensor" in str(error)
                or "fake impl" in str(error)
            )
            if not (lacks_kernel or by_values.intersection(op.tags)) or op is aten.index.Tensor:
                raise
            return by_value.run_for_real(self, op, args, kwargs, inputs, device)

        for position, change in plan.changed.items():
            base = inputs[position if change.base is None else change.base]
            if change.layout.storage_bytes > (block := block_of(base)).size:
                block.reallocate(change.layout.storage_bytes, block.device)
            hollow.repoint(inputs[position], hollow.view_of(base, change.layout))
        new: list[Hollow | None] = []

        def made(output: plans.Output) -> Hollow:
            if output.base is not None:
                new.append(None)
                base = inputs[output.base]
                return base if output.is_input else hollow.view_of(base, output.layout)
            block = Block(self.ledger, output.layout.storage_bytes, device)
            new.append(tensor := hollow.allocated(output.layout, block))
            return tensor

        result = mapped(plan.result, made, plans.Output)
        if device != "meta":
            if size := scratch.size(name, shaped, plan.result, device):
                Block(self.ledger, size, device)
            if plan.work:
                thread = threading.get_native_id()
                self.ledger.operations.append(
                    Operation(thread, start, clock.now(), name, plan.work)
                )
        values.propagate(op, args, kwargs, inputs, new)
        return result

    def _device(self, op: Any, inputs: list[Hollow], asked: torch.device | None) -> str:
        """Where the result is. An operand that the code left elsewhere counts there from now on."""
        if asked is not None:
            return kind_of(asked)
        kinds = [kind_of(tensor.device) for tensor in inputs]
        if len(set(kinds)) < 2 or plans.traits(op).name in _COPIES:
            return kinds[0] if kinds else "cpu"
        placed = [
            (t, kind) for t, kind in zip(inputs, kinds, strict=True) if t.ndim or kind != "cpu"
        ]
        device = min((kind for _, kind in placed), key=("cuda", "cpu", "meta").index)
        for tensor, _ in placed:
            if (block := block_of(tensor)).device not in (device, "cuda"):
                block.reallocate(block.size, device)
        return device


class Operators(TorchDispatchMode):
    """Hands every operator of its thread to the machine."""

    supports_higher_order_operators = True

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._machine.is_dry:
            return self._machine.dispatch(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def original(value: Any) -> Any:
    """The user's own tensor, if this is a stand-in for one."""
    if type(value) is Hollow and (ref := value.__dict__.get("original")):
        return value if (found := ref()) is None else found
    return value


def _for_originals(hooks: Any) -> Any:
    """Hooks that are handed the user's tensor, which they may look up, in place of its stand-in."""
    return type(hooks)(
        (key, lambda tensor, hook=hook: hook(original(tensor))) for key, hook in hooks.items()
    )


def _check_ordinary(tensor: Tensor) -> None:
    is_special = tensor.is_nested or tensor.is_quantized or hasattr(tensor, "__tensor_flatten__")
    if is_special or tensor.layout is not torch.strided:
        raise ProfileError(
            "A dry run cannot follow sparse, nested, quantised or distributed tensors, and the "
            "code used one."
        )


def _contents(tensor: Tensor) -> Any:
    """A real storage on the host with the values of the tensor's own, if that costs little."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_meta:
        return None
    storage = tensor.untyped_storage()
    if tensor.is_cpu:
        return storage
    is_wanted = values.is_small(storage.nbytes(), tensor.dtype) and not tensor.requires_grad
    return storage.cpu() if is_wanted and tensor.is_cuda else None
