import math

from tests.ui.samples import MIB, decoder, node, profile_of, table


def test_a_class_sums_its_modules_and_the_slowest_comes_first():
    frame = decoder().by_type()
    assert frame.type.tolist()[:4] == ["Decoder", "Linear", "ModuleList", "Layer"]
    attention = frame.set_index("type").loc["Attention"]
    assert (attention.modules, attention.calls) == (4, 4)
    assert (attention.cpu_ms, attention.cpu_self_ms, attention.cpu_bwd_ms) == (16, 4, 8)
    assert "AdamW" not in set(frame.type)


def test_nested_modules_of_one_class_count_once():
    inner = node("inner", "Block", node("fc", "Linear", fwd=4, mib=1, params=10), fwd=2)
    outer = node("outer", "Block", node("between", "Other", inner), fwd=1)
    df = table(outer, node("beside", "Block", fwd=10, mib=3))
    block = profile_of(df).by_type().set_index("type").loc["Block"]
    assert (block.modules, block.calls) == (3, 3)
    assert (block.cpu_ms, block.cpu_self_ms, block.params) == (17, 13, 10)
    assert block.cpu_at_peak_bytes == 4 * MIB
    assert block.cpu_peak_bytes == 6 * MIB


def test_what_was_not_measured_stays_missing():
    assert decoder().by_type().cuda_ms.isna().all()


def test_a_table_with_no_modules_or_no_classes_gives_an_empty_frame():
    for df in (table(), decoder().df.assign(type=math.nan)):
        frame = profile_of(df).by_type()
        assert frame.empty
        assert {"type", "modules", "cpu_ms"} <= set(frame.columns)
