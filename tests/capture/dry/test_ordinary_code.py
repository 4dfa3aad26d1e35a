"""Training code runs dry unchanged, and is told what was assumed."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import nbprof
from tests.capture.dry.support import dry, mlp, said, total


@pytest.mark.parametrize("card", [None, "T4"])
def test_a_loop_written_for_cuda(card, capsys):
    data = TensorDataset(torch.randn(24, 8), torch.randint(8, (24,)))
    loader = DataLoader(data, 8, shuffle=True, num_workers=1, pin_memory=True)

    def loop():
        model = mlp(8).to("cuda")
        average = copy.deepcopy(model)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        for x, y in loader:
            x, y = x.cuda(non_blocking=True), y.to("cuda:0")
            with torch.autocast("cuda"):
                out = checkpoint(model, x + torch.zeros(8, device=x.device), use_reentrant=False)
                loss = nn.functional.cross_entropy(out, y)
            assert (out.dtype, loss.dtype, out.device.type) == (torch.half, torch.float, "cuda")
            assert torch.isfinite(loss)
            assert not out.isnan().any()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            print(f"{loss:.2f}", loss.item(), out, (out.argmax(1) == y).sum().item())
        torch.cuda.synchronize()
        with torch.inference_mode():
            assert average(x).cpu().numpy().shape == (8, 8)

    p = dry(loop, device=card)
    assert p.summary.steps == 3
    assert p.summary.memory["cuda"].optimizer_bytes == 2 * p.summary.memory["cuda"].gradient_bytes
    assert "<dry run>" in capsys.readouterr().out


def test_values_that_depend_on_no_weight_are_real():
    lengths = torch.tensor([5, 3])

    def code():
        mask = torch.arange(6) < lengths[:, None]
        assert mask.sum().item() == 8
        assert torch.randn(2, 6, 2**16)[mask].shape == (8, 2**16)
        assert lengths.unique().tolist() == [3, 5]
        packed = nn.utils.rnn.pack_padded_sequence(torch.randn(6, 2, 4), lengths)
        out, found = nn.utils.rnn.pad_packed_sequence(nn.GRU(4, 4)(packed)[0])
        out.sum().backward()
        assert found.tolist() == [5, 3]

    assert not said(dry(code), "values")


def test_a_note_names_the_line_of_each_guess():
    def code():
        out = mlp(8)(torch.ones(4, 8))
        if out.sum() > 0:
            assert out[out > 0].shape == (32,)

    p, first = dry(code), inspect.getsourcelines(code)[1]
    assert f"code.py:{first + 2} " in said(p, "taken as True")
    assert f"code.py:{first + 3} " in said(p, "Every element")


def test_what_cannot_go_on_is_a_clear_error():
    sparse = torch.eye(3).to_sparse()
    with pytest.raises(nbprof.ProfileError, match="sparse"):
        dry(lambda: sparse @ torch.ones(3))
    with pytest.raises(nbprof.ProfileError, match=r"cannot go on at aten::.*unique"):
        dry(lambda: torch.randn(2**30).unique())
    with pytest.raises(RuntimeError, match=r"reduction dim|shapes"):
        dry(lambda: mlp(8)(torch.ones(4, 9)))


def test_from_pretrained_reads_no_weights_and_save_pretrained_writes_none(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=64)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained(tmp_path / "old")

    def code():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "old")
        assert "<dry run>" in repr(loaded.lm_head.weight)
        tokens = torch.randint(64, (2, 8))
        loaded(tokens, labels=tokens).loss.backward()
        assert loaded.generate(tokens, max_new_tokens=2).shape == (2, 10)
        loaded.save_pretrained(tmp_path / "new")

    p = dry(code)
    assert p.summary.memory["cpu"].parameter_bytes == sum(q.nbytes for q in model.parameters())
    assert total(p) > 0
    assert not (tmp_path / "new").exists()
