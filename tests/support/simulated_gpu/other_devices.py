"""Has the simulated GPU appear under its own name, as MPS or as an XPU, for one test.

The process must have been started with SIMULATE_WITHOUT_CUDA=1.
"""

import ctypes
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch._dynamo  # As it is imported, it looks into functions that are replaced below.

from tests.support import simulated_gpu as simulator

gpu = simulator.gpu
_WAIT = ctypes.CFUNCTYPE(None)(gpu.drain)
_XPU_NAMES = {
    "cudaLaunchKernel": "urEnqueueKernelLaunch",
    "cudaMemcpyAsync": "urEnqueueUSMMemcpy",
    "cudaDeviceSynchronize": "urQueueFinish",
    "cudaEventSynchronize": "urEventWait",
    "Memcpy DtoH (Device -> Pageable)": "Memcpy D2M (DEVICE -> MEMORY)",
}


def can_be_waited_for(answer):
    """Whether `torch.accelerator.synchronize` works. It is torch's own, down to the guard."""
    torch.accelerator.current_device_index()  # It starts the backend, as a real tensor would.
    simulator.library.set_wait(_WAIT if answer else None)


@contextmanager
def appearing_as(name):
    """`name` is "simulated", "mps" or "xpu". Only an XPU has a tracer or reports its blocks."""
    gpu.drain()
    gpu.reset()
    gpu.reports_blocks = name == "xpu"
    gpu.names = _XPU_NAMES
    simulator.library.report_as_xpu(name == "xpu")
    can_be_waited_for(name == "simulated")
    with pytest.MonkeyPatch.context() as patch:
        if name == "xpu":
            activities = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.XPU}
            patch.setattr(torch.autograd.profiler, "_supported_activities", lambda: activities)
        patch.setattr(simulator.GpuTensor, "device", torch.device(name, 0))
        for (owner, function), answer in _functions(name).items():
            patch.setattr(owner, function, answer, raising=False)
        yield gpu
    gpu.reset()


def _functions(name):
    if name == "simulated":
        return {(torch.simulated, "memory_allocated"): lambda index: gpu.allocated}
    if name == "mps":
        return {
            (torch.backends.mps, "is_available"): lambda: True,
            (torch.backends.mps, "get_name"): lambda: "Simulated M1",
            (torch.mps, "synchronize"): lambda: gpu.raise_if_failed() or gpu.drain(),
            (torch.mps, "current_allocated_memory"): lambda: gpu.allocated,
            (torch.mps, "driver_allocated_memory"): lambda: gpu.reserve.reserved,
            (torch.mps, "recommended_max_memory"): lambda: 2**34,
            (torch.mps, "_is_in_bad_fork"): lambda: False,
        }
    functions = {
        "_lazy_init": lambda: None,
        "is_initialized": lambda: True,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": nullcontext,
        "Event": simulator.Event,
        "get_device_properties": simulator.properties,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: gpu.call("cudaDeviceSynchronize", gpu.drain),
        "_sleep": lambda cycles: gpu.launch("spin_kernel", 1_000 + cycles),
        "memory_stats": simulator.statistics,
        "mem_get_info": lambda device=None: gpu.reserve.free_and_total(),
        "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak", gpu.allocated),
    }
    found = {(torch.xpu, function): answer for function, answer in functions.items()}
    return found | {(torch.xpu.memory, "memory_stats"): simulator.statistics}
