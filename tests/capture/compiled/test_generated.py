"""Reading Inductor's generated Python, and timing its launches."""

from contextlib import nullcontext
from types import FunctionType, SimpleNamespace

import pytest
from torch import nn

from nbprof.capture.backend.compiler import generated
from nbprof.capture.backend.compiler.names import module_at

SOURCE = '''
cpp_fused_relu_0 = async_compile.cpp_pybinding(['float*', 'const float*', 'float*'], r"""
extern "C"  void  kernel(float* in_out_ptr0,
                       const float* in_ptr0,
                       float* out_ptr0)
""")
triton_poi_fused_sum_1 = async_compile.triton('triton_poi_fused_sum_1', """
@triton_heuristics.pointwise(size_hints={'x': 8})
@triton.jit
def triton_poi_fused_sum_1(in_ptr0, out_ptr0, xnumel, XBLOCK : tl.constexpr):
""", device_str='cuda')

class Runner:
    def call(self, args):
        primals_1, primals_2, primals_3 = args
        args.clear()
        s77 = primals_1
        with guard(0):
            buf0 = empty_strided_cuda((s77, 4), (4, 1))
            # Topologically Sorted Source Nodes: [view, linear], Original ATen: [aten.mm]
            extern_kernels.mm(primals_2, reinterpret_tensor(primals_3, (4, 4)), out=buf0)
            del primals_3
            buf1 = buf0; del buf0  # reuse
            buf2 = empty_strided_cuda((s77, 4), (4, 1))
            cpp_fused_relu_0(buf1, primals_2.item(), buf2)
            buf3 = reinterpret_tensor(buf1, (4, )); del buf1  # reuse
            # Topologically Sorted Source Nodes: [total], Original ATen: [aten.sum]
            stream0 = get_raw_stream(0)
            triton_poi_fused_sum_1.run(buf2, buf3, 4, stream=stream0)
            buf4 = torch.ops.aten.sort.stable(buf3, stable=False)
            buf5 = buf4[0]
        return (buf5, None, reinterpret_tensor(buf2, (4, )), s77, )
'''


def test_each_form_of_launch_is_read_with_its_buffers():
    program, _ = generated.read(SOURCE, "file.py", None)
    product, relu, total, sort = program.launches
    assert [(launch.name, launch.is_generated, launch.sources) for launch in program.launches] == [
        ("extern_kernels.mm", False, ("view", "linear")),
        ("cpp_fused_relu_0", True, ()),
        ("triton_poi_fused_sum_1", True, ("total",)),
        ("torch.ops.aten.sort.stable", False, ()),
    ]
    assert product.reads == {1, 2} and program.sizes == {0}
    assert relu.reads == {1, *product.writes}, "in place, a buffer keeps its values"
    assert total.reads == {program.results[2]} < relu.writes, "as mere memory, it does not"
    assert sort.reads == total.writes and {program.results[0]} == sort.writes
    assert program.results[1::2] == (None, None)


def test_stamps_part_the_launches_with_their_allocations_and_releases():
    happened = []

    def doing(word, result=None):
        return lambda *args, **options: happened.append(word) or result

    class Input:
        __del__ = doing("release")

    _, code = generated.read(SOURCE, "file.py", SimpleNamespace(take=doing("|")))
    names = {
        "guard": nullcontext,
        "get_raw_stream": int,
        "reinterpret_tensor": lambda *args: None,
        "empty_strided_cuda": doing("allocate"),
        "extern_kernels": SimpleNamespace(mm=doing("mm")),
        "cpp_fused_relu_0": doing("relu"),
        "triton_poi_fused_sum_1": SimpleNamespace(run=doing("sum")),
        "torch": SimpleNamespace(ops=SimpleNamespace(aten=SimpleNamespace(sort=None))),
    }
    names["torch"].ops.aten.sort = SimpleNamespace(stable=doing("sort", ["sorted"]))
    assert FunctionType(code, names)(None, [5, SimpleNamespace(item=int), Input()]) == (
        "sorted",
        None,
        None,
        5,
    )
    assert " ".join(happened) == "| allocate mm release | allocate relu | sum | sort |"
    assert code.co_filename == "file.py"
    assert "def call" in SOURCE.split("\n")[code.co_firstlineno - 1]


@pytest.mark.parametrize(
    "source", ["call = wrap(entry)", "def call(self, args):\n    return self.partitions[0](args)"]
)
def test_code_of_another_form_is_refused(source):
    with pytest.raises(generated.UnreadableError, match="form that nbprof does not know"):
        generated.read(source, "file.py", None)


@pytest.mark.parametrize(
    ("path", "is_found"),
    [
        ("L['self'].blocks.0.a b", True),
        ("getattr(L['self'].blocks, '0').a b", True),
        ("L['args'][0]['key']", True),
        ("G['layer']", True),
        ("L['gone'].blocks", False),
        ("L['args']", False),
        ("next(iter(L['args']))", False),
    ],
)
def test_dynamos_names_for_modules(path, is_found):
    layer = nn.ReLU()
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.ModuleDict({"a b": layer})])})
    scopes = {"L": {"self": model, "args": ({"key": layer},)}, "G": {"layer": layer}}
    assert module_at(path, scopes) is (layer if is_found else None)
