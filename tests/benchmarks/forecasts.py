"""The error of forecasts over the test zoo, against really making the change.

    python -m tests.benchmarks.forecasts [NAME ...]

A training step of each model is profiled at the zoo's batch, and at four times that, which is the
first forecast. At the larger batch, where activations matter, two more are followed by running
their own code: checkpointing the model's repeated block, and the lowest peak that `fit` finds.
"""

import copy
import sys
import warnings

import numpy as np
import torch

from tests.capture.test_zoo import ZOO
from tests.support.changes import paste, peak, repeated, train_step

BATCH_FACTOR = 4
BLOCKS = {
    "resnet18": ["BasicBlock"],
    "mobilenet_v3": ["InvertedResidual"],
    "efficientnet": ["MBConv"],
    "shufflenet": ["InvertedResidual"],
    "squeezenet": ["Fire"],
    "regnet": ["ResBottleneckBlock"],
    "densenet": ["_DenseLayer"],
    "vit": ["EncoderBlock"],
    "swin": ["SwinTransformerBlock"],
    "lraspp": ["InvertedResidual"],
    "faster_rcnn": ["InvertedResidual"],
    "ssdlite": ["InvertedResidual"],
    "convnext": ["ConvNeXtBlock"],
    "deit": ["Block"],
    "mixer": ["MixerBlock"],
    "mobilevit": ["BottleneckBlock", "MobileVitBlock"],
    "ghostnet": ["GhostBottleneck"],
    "bert": ["BertLayer"],
    "albert": ["AlbertLayer"],
    "gpt2": ["GPT2Block"],
    "llama": ["LlamaDecoderLayer"],
    "mixtral": ["MixtralDecoderLayer"],
    "t5": ["T5Block"],
    "bart": ["BartEncoderLayer", "BartDecoderLayer"],
    "whisper": ["WhisperEncoderLayer", "WhisperDecoderLayer"],
    "lstm": ["LSTM"],
    "transformer": ["TransformerEncoderLayer", "TransformerDecoderLayer"],
}
KINDS = ("batch", "blocks", "lowest")


def trials(name):
    """The peak at the larger batch, and for each kind of change its forecast and its profile."""
    make, inputs = ZOO[name]
    torch.manual_seed(0)
    model = make().train()
    for module in model.modules():
        module.memory_efficient = False  # The zoo's DenseNet would checkpoint itself.
    p, found = train_step(model, inputs), {}
    if name != "lstm":  # Its batch is written into the model.
        forecast, inputs = p.forecast(batch=BATCH_FACTOR), repeated(inputs, BATCH_FACTOR)
        p = train_step(model, inputs)
        found["batch"] = forecast, p
    for kind, forecast in (("blocks", p.forecast(BLOCKS[name])), ("lowest", p.fit(1).forecast)):
        if forecast.checkpoint:
            changed = copy.deepcopy(model)
            paste(forecast.code, changed)
            found[kind] = forecast, train_step(changed, inputs)
    return peak(p), found


def main(names):
    warnings.simplefilter("ignore")
    errors = {kind: [] for kind in KINDS}
    print(f"{'MiB':12}{'today':>8}" + "".join(f"{kind:>11}{'measured':>9}{'':7}" for kind in KINDS))
    for name in names:
        before, found = trials(name)
        line = f"{name:12}{before / 2**20:8.2f}"
        for kind in KINDS:
            if kind not in found:
                line += " " * 27
                continue
            forecast, measured = found[kind][0].peak_bytes, peak(found[kind][1])
            errors[kind].append(error := forecast / measured - 1)
            line += f"{forecast / 2**20:11.2f}{measured / 2**20:9.2f}{error:+7.1%}"
        print(line, flush=True)
    for kind, values in errors.items():
        if values:
            middle, most, worst = np.percentile(np.abs(values), [50, 90, 100], method="higher")
            print(
                f"{kind}: {len(values)} models, median error {middle:.1%}, nine in ten within "
                f"{most:.1%}, all within {worst:.1%}"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ZOO)
