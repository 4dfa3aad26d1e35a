"""Ranges that overlap instead of nesting."""

import asyncio

import pytest
import torch
from torch.profiler import record_function

import nbprof
from tests.support.checks import assert_adds_up, rows
from tests.support.models import mlp, noted


def test_the_ranges_of_concurrent_tasks_share_a_row_under_their_own_parent(fake_clock):
    model = fake_clock.layer(2)

    async def serve():
        for _ in range(20):
            with record_function("request"):
                await asyncio.sleep(0)
                with record_function("decode"):
                    fake_clock.spend(1)
                    model(None)

    async def main():
        await asyncio.gather(*(serve() for _ in range(50)))

    with nbprof.profile() as p, record_function("all"):
        asyncio.run(main())
    assert_adds_up(p)
    assert dict(zip(p.df.path, p.df.calls, strict=True)) == {
        "(cell)": 1,
        "all": 1,
        "all/request": 1000,
        "all/request/decode": 1000,
        "model": 1000,
    }
    assert rows(p).cpu_ms[["all/request/decode", "model"]].tolist() == pytest.approx([1000, 2000])
    assert noted(p, "concurrent tasks")


def test_generators_that_take_turns_nest_no_deeper_than_they_are_many():
    def steps(name):
        for _ in range(100):
            with record_function(name):
                yield

    with nbprof.profile() as p:
        list(zip(steps("a"), steps("b"), strict=True))
    assert_adds_up(p)
    assert p.df.depth.max() == 2 and p.df.calls[1:].sum() == 200


def test_a_backward_pass_in_a_section_is_the_sections():
    model = mlp()
    with nbprof.profile() as p:
        loss = model(torch.ones(8)).sum()
        with record_function("backward"):
            loss.backward()
    assert rows(p).cpu_bwd_ms["backward"] > 0 and not noted(p, "concurrent")
