"""Small models that are not in the zoo on which forecasts were developed, with their inputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn


class Kind(NamedTuple):
    make: Callable[[], nn.Module]
    #: Makes this many samples.
    samples: Callable[[int], torch.Tensor]
    #: The class of the block that it repeats, if any.
    block: str = ""


class DoubleConv(nn.Sequential):
    def __init__(self, before, after):
        super().__init__()
        for width in (before, after):
            self.extend([nn.Conv2d(width, after, 3, padding=1), nn.GroupNorm(2, after), nn.SiLU()])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([DoubleConv(3, 8), DoubleConv(8, 16)])
        self.up = nn.ModuleList([DoubleConv(24, 8), DoubleConv(8, 8)])
        self.pool, self.grow = nn.MaxPool2d(2), nn.Upsample(scale_factor=2)

    def forward(self, x):
        fine = self.down[0](x)
        coarse = self.grow(self.down[1](self.pool(fine)))
        return self.up[1](self.up[0](torch.cat([fine, coarse], 1)))


class Recommender(nn.Module):
    """Its table is large and a batch reads little of it, so the optimizer has most of the work."""

    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(20_000, 32)
        self.score = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, x):
        return self.score(self.items(x))


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 48, batch_first=True), nn.Linear(48, 1024)

    def forward(self, x):
        return self.head(self.gru(x)[0])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(64, 512), nn.GLU(), nn.Linear(256, 64)

    def forward(self, x):
        return x + self.down(self.gate(self.up(x)))


class Overwrites(Gated):
    """Changes its input, so it cannot be run a second time."""

    def forward(self, x):
        return super().forward(x.relu_())


class Remembers(Gated):
    """Keeps its largest activation, so checkpointing cannot release that."""

    def forward(self, x):
        self.hidden = self.up(x)
        return x + self.down(self.gate(self.hidden))


class Contrastive(nn.Module):
    """Scores each sample against every other, so its memory grows as the square of the batch."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))

    def forward(self, x):
        codes = self.encoder(x)
        return (codes @ codes.T).log_softmax(1).diagonal()


def gated(depth=4):
    return nn.Sequential(*(Gated() for _ in range(depth)))


def stack_of(block):
    return lambda: nn.Sequential(nn.Linear(64, 64), *(block() for _ in range(4)))


def poolformer():
    from timm.models.metaformer import MetaFormer

    return MetaFormer(depths=(2, 2), dims=(16, 32), num_classes=256)


def language_model(name, **sizes):
    def make():
        import transformers

        cls = getattr(transformers, name)
        return cls(cls.config_class(vocab_size=256, **sizes))

    return make


def floats(*shape):
    return lambda count: torch.randn(count, *shape)


def integers(high, *shape):
    return lambda count: torch.randint(high, (count, *shape))


SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
MODELS = {
    "unet": Kind(UNet, floats(3, 32, 32), "DoubleConv"),
    "recommender": Kind(Recommender, integers(20_000, 8)),
    "gru": Kind(Forecaster, floats(12, 8)),
    "glu": Kind(gated, floats(32, 64), "Gated"),
    "tiny": Kind(lambda: gated(2), floats(64)),
    "overwrites": Kind(stack_of(Overwrites), floats(32, 64), "Overwrites"),
    "remembers": Kind(stack_of(Remembers), floats(32, 64), "Remembers"),
    "contrastive": Kind(Contrastive, floats(16)),
    "poolformer": Kind(poolformer, floats(3, 64, 64), "MetaFormerBlock"),
    "distilbert": Kind(
        language_model("DistilBertForMaskedLM", dim=64, hidden_dim=256, n_layers=3, n_heads=2),
        integers(256, 32),
        "TransformerBlock",
    ),
    "neox": Kind(
        language_model("GPTNeoXForCausalLM", intermediate_size=256, use_cache=False, **SIZES),
        integers(256, 32),
        "GPTNeoXLayer",
    ),
}
