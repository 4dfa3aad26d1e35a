"""Has Inductor write for the CPU the code that it writes for a GPU, and stands in for the kernels.

The scheduling and the generated Python are torch's own. No C++ is compiled, which makes it quick,
but no kernel computes anything, so the results are not worth reading.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch


@contextmanager
def triton_form(on_launch=lambda name: None):
    pytest.importorskip("triton")
    pytest.importorskip("torch._inductor.output_code")

    def kernel(_self, name, source, device_str=None):
        return SimpleNamespace(run=lambda *args, **options: on_launch(name))

    patches = {
        "torch._inductor.async_compile.AsyncCompile.triton": kernel,
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch.utils._triton.has_triton": lambda: True,
        "torch.utils._triton.triton_hash_with_backend": lambda: "none",
    }
    torch._dynamo.reset()
    with ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        stack.enter_context(
            torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False)
        )
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield
    torch._dynamo.reset()
