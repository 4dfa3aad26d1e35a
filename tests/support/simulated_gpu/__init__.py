"""A GPU for machines with none. Importing it patches torch, never nbprof, for the whole process.

Code that uses `device="cuda"` then runs. Kineto, torch's event tree, autograd's device thread and
the allocator's reports are real. The kernels are not: each operator queues one, of a microsecond
plus `NS_PER_FLOP` for a matrix product, while the host works out its result. `gpu` has the truth to
compare with, and the faults that can be staged. It needs Linux, g++ and a CUDA build of torch.
"""

import os
import time
import warnings
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.simulated_gpu import tracer
from tests.support.simulated_gpu.device import Device

NS_PER_FLOP = 0.05
#: How many times as fast a float32 product is where TF32 is allowed.
TF32_SPEEDUP = 8
#: Without it, other_devices.py says what kind of device this is.
AS_CUDA = not os.environ.get("SIMULATE_WITHOUT_CUDA")
aten = torch.ops.aten

_setup_privateuseone_for_python_backend(rename="simulated")
torch.simulated.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
# Without this function, torch 2.11 never takes a backend for started.
torch.simulated._lazy_init = lambda: None
library = tracer.load()
library.install()
gpu = Device(library)
_storages = set()


@contextmanager
def _unprofiled():
    library.swap_profiler_state()
    try:
        yield
    finally:
        library.swap_profiler_state()


def _release(key, block):
    _storages.remove(key)
    gpu.release(*block)


class GpuTensor(torch.Tensor):
    """Python takes it for a CUDA tensor, and autograd gives it a device thread."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = torch.device("cuda" if AS_CUDA else "simulated", 0), AS_CUDA

    def __new__(cls, values):
        storage = values.untyped_storage()
        if storage.nbytes() and storage._cdata not in _storages:
            block = gpu.allocate(storage.nbytes(), storage.data_ptr())
            _storages.add(storage._cdata)
            weakref.finalize(storage, _release, storage._cdata, block).atexit = False
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device="simulated:0", **layout
        )
        self.values_on_host = values
        return self

    def __repr__(self):
        return f"GpuTensor({self.values_on_host})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        target = kwargs.pop("device", None)
        downloads = op is aten._local_scalar_dense.default or (target and target.type == "cpu")
        plain, kwargs = tree_map_only(cls, lambda x: x.values_on_host, (args, kwargs))
        with _unprofiled():
            result = op(*plain, **kwargs)
        if downloads or (op is aten.copy_.default and not isinstance(args[0], cls)):
            gpu.launch("Memcpy DtoH (Device -> Pageable)", call="cudaMemcpyAsync", wait=gpu.drain)
            return result
        if op.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            gpu.take_workspace()
            ns = 2 * result.numel() * plain[-1].shape[-2] * NS_PER_FLOP
            if (
                result.dtype == torch.float32
                and torch.backends.cuda.matmul.fp32_precision == "tf32"
            ):
                ns /= TF32_SPEEDUP
            gpu.launch(str(op), 1_000 + int(ns))
        elif not op.is_view and "empty" not in op.__name__ and op is not aten._unsafe_view.default:
            gpu.launch(str(op))
        if op._schema.is_mutable:
            return args[0] if op._schema.returns else None
        return tree_map_only(torch.Tensor, cls, result)


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self):
        gpu.raise_if_failed()
        self._time = max(time.time_ns(), gpu.free_at)

    def synchronize(self):
        gpu.call("cudaEventSynchronize", gpu.drain)

    def elapsed_time(self, end):
        return (end._time - self._time) / 1e6


def _allocating(op):
    def allocate(*args, **options):
        with _unprofiled():
            values = op(*args, **options | {"device": "cpu"})
        return GpuTensor(values)

    return allocate


def _made_on_host(tensor):
    """`torch.tensor` copies to the device in a way that no subclass sees."""

    def make(data, *, device=None, requires_grad=False, **options):
        return tensor(data, **options).to(device).requires_grad_(requires_grad)

    return make


def statistics(device=None):
    figures = {"allocated_bytes.all.current": gpu.allocated, "allocated_bytes.all.peak": gpu.peak}
    return figures | {"allocation.all.allocated": gpu.allocations} | gpu.reserve.statistics()


def properties(device=None):
    return SimpleNamespace(
        name="Simulated GPU",
        total_memory=gpu.reserve.total,
        major=9,
        minor=0,
        L2_cache_size=gpu.cache_bytes,
    )


def _unless_failed(answer):
    return lambda *args, **options: gpu.raise_if_failed() or answer(*args, **options)


def _patch_cuda():
    answers = {
        "_lazy_init": lambda: setattr(gpu, "initialised", True),
        "is_initialized": lambda: gpu.initialised,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "Event": Event,
    }
    calls = {
        "current_device": lambda: 0,
        "device": nullcontext,
        "get_device_properties": properties,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda *args, **options: True,
        "get_rng_state": lambda device=None: torch.zeros(1, dtype=torch.uint8),
        "set_rng_state": lambda state, device=None: None,
        "synchronize": lambda device=None: gpu.call("cudaDeviceSynchronize", gpu.drain),
        "_sleep": lambda cycles: gpu.launch("spin_kernel", 1_000 + cycles),
        "memory_stats": statistics,
        "mem_get_info": lambda device=None: gpu.reserve.free_and_total(),
        "empty_cache": lambda: gpu.reserve.empty_cache(),
        "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak", gpu.allocated),
    }
    answers |= {name: _unless_failed(answer) for name, answer in calls.items()}
    for name, answer in answers.items():
        setattr(torch.cuda, name, answer)
    torch.cuda.memory.memory_stats = torch.cuda.memory_stats
    torch._C._cuda_hasPrimaryContext = lambda device: gpu.initialised


def _register_factories():
    torch.tensor = _made_on_host(torch.tensor)
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that the kernels of CUDA are overridden.
        # Other factories fill one of the empty ones, but `arange` would resize it.
        ranges = aten.arange.default, aten.arange.start, aten.arange.start_step
        for op in (aten.empty.memory_format, aten.empty_strided.default, *ranges):
            for key in ("PrivateUse1", *(["CUDA"] if AS_CUDA else ["MPS", "XPU"])):
                kernels.impl(op, _allocating(op), key)
    return kernels


def _patch_kineto():
    """CUPTI cannot load, so Kineto is asked for the host alone. The tracer does the rest."""
    autograd, activity = torch._C._autograd, torch._C._profiler.ProfilerActivity
    prepare, enable = autograd._prepare_profiler, autograd._enable_profiler

    def enable_host(config, wanted, *rest):
        gpu.begin_session(traced=(activity.CUDA if AS_CUDA else activity.XPU) in wanted)
        enable(config, {activity.CPU} if activity.CPU in wanted else {activity.CUDA}, *rest)

    autograd._prepare_profiler = lambda config, _, *rest: prepare(config, {activity.CPU}, *rest)
    autograd._enable_profiler = enable_host


if AS_CUDA:
    _patch_cuda()
_kernels = _register_factories()
_patch_kineto()
