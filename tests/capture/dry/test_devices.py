"""A dry run for a GPU follows CUDA's rules."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import nbprof
from nbprof.analysis.forecast import cards
from nbprof.capture.backend.dry.cuda_rules import POLICIES
from tests.capture.dry.support import dry, job, mlp, total, train
from tests.capture.dry.test_figures import Attention


def test_code_for_the_host_counts_as_the_same_code_for_cuda():
    moved, written = dry(job, device="L4"), dry(lambda: job(device="cuda"))
    assert total(moved, "cuda") == pytest.approx(total(written, "cuda"), rel=0.01)
    assert (moved.blocks["bytes"] % 512 == 0).all()
    assert moved.ops["op"].str.contains("_foreach_").any()

    model, x = mlp(), torch.randn(600, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, x)
    older = dry(lambda: train(model, optimizer, x), device="L4")
    assert total(older, "cuda") == pytest.approx(total(written, "cuda"), rel=0.01)


@pytest.mark.parametrize(
    ("card", "dtype", "masked", "kernel"),
    [
        ("A100-40GB", torch.bfloat16, False, "flash"),
        ("A100-40GB", torch.bfloat16, True, "efficient"),
        ("A100-40GB", torch.float32, False, "efficient"),
        ("T4", torch.float16, False, "efficient"),
        ("T4", torch.bfloat16, False, None),
    ],
)
def test_attention_with_dropout_is_fused_where_the_card_fuses_it(card, dtype, masked, kernel):
    def code():
        x = Attention().to("cuda", dtype).project(torch.randn(1, 8, 2047, 64).to("cuda", dtype))
        mask = torch.ones(2047, 2047, dtype=torch.bool, device="cuda") if masked else None
        nn.functional.scaled_dot_product_attention(x, x, x, mask, 0.1).sum().backward()

    p = dry(code, device=card)
    assert set(re.findall("flash|efficient", " ".join(p.ops["op"]))) == {kernel} - {None}
    assert (total(p, "cuda") < 8 * 2047**2 * 2) == bool(kernel)


def test_autocast_follows_the_lists_in_torchs_own_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macros = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
    for macro, names in zip(macros, POLICIES.values(), strict=True):
        body = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
        assert set() < set(re.findall(r"_\((\w+)", body)) <= set(names.split())


def test_autocast_keeps_one_copy_of_a_weight_and_uses_cudas_dtypes():
    def code():
        layer, x = nn.Linear(1024, 1024, bias=False), torch.ones(1, 1024)
        with torch.autocast("cpu"):
            out = layer(layer(layer(x)))
            assert (out.dtype, out.softmax(-1).dtype) == (torch.bfloat16, torch.float32)

    assert total(dry(code, device="L4"), "cuda") == pytest.approx(6 * 2**20, rel=0.01)


def test_the_header_says_whether_it_fits_and_bounds_the_time(tmp_path):
    def code():
        nn.Linear(2**15, 2**15, bias=False).bfloat16()(torch.ones(2**13, 2**15).bfloat16())

    p = dry(code, device="a100 40gb")
    p.save(tmp_path / "p.nbprof")
    text = " ".join(nbprof.load(tmp_path / "p.nbprof").to_text().split())
    assert "fits A100-40GB, 36.4 GiB to spare" in text
    assert "at least 56.4 ms a step" in text  # 2**44 FLOPs at 312e12 a second.
    assert p.fit().budget_bytes == p.fit("A100-40GB").budget_bytes == 42_297_524_224
    assert "does not fit a GPU of 2.00 GiB, 1.00 GiB over" in dry(code, device="2GiB").to_text()


def test_a_device_that_is_not_known_is_refused_before_the_code_runs():
    assert cards.find("NVIDIA GeForce RTX 4090") == cards.find("4090")
    for device, words in (("A100", "A100-40GB or A100-80GB"), ("cuda", "T4"), (-1, "not a size")):
        with pytest.raises(nbprof.ProfileError, match=words):
            nbprof.profile(dry=True, device=device)
    with pytest.raises(nbprof.ProfileError, match="only for a dry run"):
        nbprof.profile(device="T4")
