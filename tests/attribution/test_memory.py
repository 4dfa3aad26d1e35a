"""Memory figures, against models whose figures can be worked out by hand."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbprof
from tests.support.checks import assert_adds_up, rows
from tests.support.models import Does, noted

KIB = 1024
PARTS = [f"cpu_{part}_bytes" for part in ("alloc", "freed", "peak", "at_peak", "held")]


def kib(count):
    return torch.empty(count * KIB, dtype=torch.uint8)


def figures(profile, path):
    return (rows(profile).loc[path, PARTS] / KIB).tolist()


def test_allocated_freed_peak_and_at_peak():
    def scratch(self):
        temporary = kib(100)  # noqa: F841
        return kib(10)

    model = Does(lambda self: (self.first(), self.second()), first=Does(scratch))
    model.second = Does(lambda self: (kib(300), kib(5))[1])
    with nbprof.profile() as p:
        model()
    assert_adds_up(p)
    assert figures(p, "model.first") == [110, 100, 110, 10, 0]
    assert figures(p, "model.second") == [305, 300, 305, 305, 0]
    assert figures(p, "model") == [415, 400, 315, 315, 0]
    assert figures(p, "(cell)") == [415, 415, 315, 315, 0]
    assert p.summary.memory["cpu"].peak_path == "model.second"
    assert p.memory_timeline.bytes.max() == 315 * KIB


def test_peak_is_the_highest_rise_within_one_call():
    model = Does(lambda self, count: kib(count))
    with nbprof.profile() as p:
        kept = [model(count) for count in (10, 40, 20)]
    assert figures(p, "model") == [70, 0, 40, 70, 0]
    assert len(kept) == 3


def test_releasing_older_tensors_gives_the_same_figures_on_every_run():
    model = Does(lambda self: self.cache.clear())
    with nbprof.profile():
        seen_before = kib(64)
    model.cache = [kib(32), seen_before]
    del seen_before
    with nbprof.profile() as p:
        model()
        kib(8)
    assert figures(p, "model") == [0] * 5
    assert figures(p, "(cell)") == [8, 8, 8, 8, 0]


def block():
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.ReLU())


def test_held_is_what_backward_needs_and_the_largest_over_steps():
    model = block()
    optimizer = torch.optim.Adam(model.parameters())
    with nbprof.profile() as p:
        for batch in (16, 64, 32):
            optimizer.zero_grad()
            model(torch.ones(batch, 16)).sum().backward()
            optimizer.step()
    # GELU keeps its input, a Linear its input, and ReLU its output. 64 x 64 floats are 16 KiB.
    held = rows(p).cpu_held_bytes / KIB
    assert held[["model.0", "model.1", "model.2", "model.3", "model"]].tolist() == [
        16,
        16,
        0,
        4,
        36,
    ]
    assert held["Adam.step"] == 0
    budget, parameters = p.summary.memory["cpu"], 4 * (16 * 64 * 2 + 64 + 16)
    assert budget.activation_bytes == 36 * KIB
    assert budget.parameter_bytes == budget.gradient_bytes == parameters
    assert budget.optimizer_bytes == 2 * parameters + 4 * 4


def test_a_parent_holds_its_largest_step_not_the_sum_of_its_childrens():
    model = Does(lambda self, x, use: getattr(self, use)(x), a=nn.Tanh(), b=nn.Tanh())
    x = torch.ones(256, requires_grad=True)
    with nbprof.profile() as p:
        for use in "ab":
            model(x, use).sum().backward()
    assert (p.df.cpu_held_bytes[1:] / KIB).tolist() == [1, 1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_shows_as_a_drop(reentrant):
    def forward(self, x):
        options = {"use_reentrant": reentrant, "preserve_rng_state": False}
        return self.b(checkpoint(self.a, x, **options))

    model = Does(forward, a=block(), b=block())
    with nbprof.profile() as p:
        model(torch.ones(64, 16, requires_grad=True)).sum().backward()
    assert (rows(p).cpu_held_bytes[["model.a", "model.b"]] / KIB).tolist() == [4, 36]


def test_running_out_of_memory_names_the_module_and_the_owners():
    def forward(self):
        return self.small(), self.large(), self.greedy()

    model = Does(
        forward,
        small=Does(lambda self: kib(1)),
        large=Does(lambda self: kib(2048)),
        greedy=Does(lambda self: kib(2**50)),
    )
    with pytest.raises(RuntimeError), nbprof.profile() as p:
        model()
    assert p.summary.failure.out_of_memory
    assert noted(p, "ran out of memory in model.greedy")
    assert noted(p, "model.large (2.00 MiB), model.small (1.00 KiB)")
