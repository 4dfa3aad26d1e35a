"""Real architectures, with small configurations and random weights."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import nbprof
from nbprof.capture.session import Capture
from tests.support.checks import assert_adds_up, rows
from tests.support.models import counted_by_hooks, noted

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

IMAGES = torch.linspace(0, 1, 2 * 3 * 64 * 64).reshape(2, 3, 64, 64)
TOKENS = torch.arange(3, 19).reshape(2, 8)
TEXT = {"input_ids": TOKENS, "labels": TOKENS}
BOXES = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])}] * 2
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
WORDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = WORDS | {"d_model": 32, "decoder_start_token_id": 1}
SEQ2SEQ |= {
    f"{side}_{what}": size
    for side in ("encoder", "decoder")
    for what, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}


def vision(name, **options):
    return lambda: torchvision.models.get_model(name, num_classes=5, **options), {"x": IMAGES}


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options), {"x": IMAGES}


def detector(name, **options):
    def make():
        return torchvision.models.get_model(name, weights_backbone=None, num_classes=3, **options)

    return make, {"images": list(IMAGES), "targets": BOXES}


def hugging(name, inputs=TEXT, **config):
    cls = getattr(transformers, name)
    return lambda: cls(cls.config_class(**config)), inputs


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 16)
        self.lstm = nn.LSTM(16, 16, 2, dropout=0.1, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(x), [8, 5], batch_first=True)
        return self.head(self.lstm(packed)[0].data)


ZOO = {
    "resnet18": vision("resnet18"),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "efficientnet": vision("efficientnet_b0"),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "squeezenet": vision("squeezenet1_1"),
    "regnet": vision("regnet_y_400mf"),
    "densenet": (
        lambda: torchvision.models.DenseNet(8, (2, 2), 16, memory_efficient=True),
        {"x": IMAGES},
    ),
    "vit": (lambda: torchvision.models.VisionTransformer(64, 16, 2, 2, 16, 32), {"x": IMAGES}),
    "swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4]),
        {"x": IMAGES},
    ),
    "lraspp": (vision("lraspp_mobilenet_v3_large", weights_backbone=None)[0], {"input": IMAGES}),
    "faster_rcnn": detector("fasterrcnn_mobilenet_v3_large_320_fpn", min_size=64, max_size=64),
    "ssdlite": detector("ssdlite320_mobilenet_v3_large"),
    "convnext": from_timm("convnext_atto"),
    "deit": from_timm("deit_tiny_distilled_patch16_224", img_size=64, depth=2),
    "mixer": from_timm("mixer_s32_224", img_size=64),
    "mobilevit": from_timm("mobilevit_xxs"),
    "ghostnet": from_timm("ghostnet_050"),
    "bert": hugging("BertForMaskedLM", **SMALL, **WORDS),
    "albert": hugging("AlbertForMaskedLM", embedding_size=16, **SMALL, **WORDS),
    "gpt2": hugging("GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4, **WORDS),
    "llama": hugging("LlamaForCausalLM", num_key_value_heads=2, **SMALL, **WORDS),
    "mixtral": hugging(
        "MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4, **SMALL, **WORDS
    ),
    "t5": hugging(
        "T5ForConditionalGeneration",
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
        **WORDS,
    ),
    "bart": hugging("BartForConditionalGeneration", **SEQ2SEQ),
    "whisper": hugging(
        "WhisperForConditionalGeneration",
        {"input_features": IMAGES[:, 0, :8, :32], "labels": TOKENS},
        num_mel_bins=8,
        max_source_positions=16,
        begin_suppress_tokens=None,
        **SEQ2SEQ,
    ),
    "lstm": (Tagger, {"x": TOKENS}),
    "transformer": (
        lambda: nn.Transformer(64, 2, 1, 1, 32, batch_first=True),
        {"src": IMAGES[0], "tgt": IMAGES[1]},
    ),
}
GENERATE = ["gpt2", "llama", "mixtral", "t5", "bart", "whisper"]


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def infer(model, inputs):
    with torch.no_grad():
        return tensors(model.eval()(**inputs))


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    outputs = tensors(model.train()(**inputs))
    sum(output.mean() for output in outputs if output.requires_grad).backward()
    optimizer.step()
    return outputs + tensors([[p.grad for p in model.parameters()], dict(model.state_dict())])


def generate(model, inputs):
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    return tensors(model.eval().generate(**inputs, max_new_tokens=4, do_sample=True))


def seeded(run, model, inputs):
    torch.manual_seed(1)
    return [*run(model, inputs), torch.get_rng_state()]


CASES = [(name, run) for name in ZOO for run in (infer, train)] + [(n, generate) for n in GENERATE]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "run"), CASES)
def test_architecture(name, run):
    make, inputs = ZOO[name]
    model = make()
    expected = seeded(run, copy.deepcopy(model), inputs)
    # Hooks turn the fused path off, so there they count calls that the model does not make.
    fused = name == "transformer" and run is infer
    hooked = copy.deepcopy(model)
    with counted_by_hooks(hooked) as counts:
        seeded(run, hooked, inputs)

    capture = Capture(ops=run is not infer)
    with capture as p:
        found = seeded(run, model, inputs)
    assert len(found) == len(expected) > 1
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert_adds_up(p)
    table = rows(p)
    assert table.cpu_ms["(cell)"] == pytest.approx(p.summary.wall_ms)
    assert table.params["model"] == sum(parameter.numel() for parameter in model.parameters())
    assert "unattributed" not in set(table.kind)
    assert not noted(p, "aten::"), p.notes
    for (path, module), twin in zip(model.named_modules(), hooked.modules(), strict=True):
        calls = table.calls[capture.paths_of(module)].sum()
        assert f"model.{path}".rstrip(".") in table.index
        assert calls == (0 if fused and path.startswith("encoder.layers.0.") else counts[twin]), (
            path
        )


@pytest.mark.parametrize(("name", "count"), [("alexnet", 24), ("resnet18", 68)])
def test_module_rows(name, count):
    model = torchvision.models.get_model(name)
    with nbprof.profile() as p:
        model(IMAGES)
    assert Counter(p.df.kind) == {"root": 1, "module": count}


def test_a_gpt2_training_step():
    make, inputs = ZOO["gpt2"]
    model = make()
    with nbprof.profile() as p:
        model(**inputs).loss.backward()
    layers = p.df[p.df.type.isin(["Linear", "Conv1D", "LayerNorm"])]
    assert len(layers) == 14 and (layers.cpu_bwd_ms > 0).all()
    # This GELU is written out of several operators, and keeps more than its output.
    output = 2 * 8 * 128 * 4
    assert rows(p).cpu_held_bytes["model.transformer.h.0.mlp.act"] // output == 4
