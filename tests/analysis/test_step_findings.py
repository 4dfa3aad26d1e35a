"""Each speaks on a planted fault, and is silent once its advice is followed."""

import gc
import json
import time

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nbprof
from tests.support.loops import Loops, Slow
from tests.support.models import Does, mlp

MIB = 2**20
RULES = ("slow_step", "memory_growth", "between_steps", "checkpoint", "data_wait")


def found(p):
    return {finding.rule: finding for finding in p.findings if finding.rule in RULES}


def nothing(step):
    return 0


def train(
    clock, *, layer=nothing, loader=nothing, root=nothing, size=None, extra=nothing, **options
):
    """Twenty steps of 30 ms, with more time where the functions say, and a second after them."""
    step = 0
    inner = Does(lambda _, x: clock.spend(9 * len(x) + layer(step)) or x)
    model = nn.Sequential(clock.layer(18), Does(lambda self, x: self.inner(x), inner=inner))
    model.weight = nn.Parameter(torch.ones(1))
    optimizer = Slow(model, clock, 3)
    batches = DataLoader(
        range(20),
        collate_fn=lambda at: clock.spend(loader(at[0])) or torch.ones(size(at[0]) if size else 1),
    )
    with nbprof.profile(**options) as p:
        clock.spend(500)
        for step, batch in enumerate(batches):
            clock.spend(root(step))
            for _ in range(1 + extra(step)):
                model(batch)
            optimizer.step()
        clock.spend(1000)
    return p


def test_a_healthy_loop_has_none(fake_clock):
    assert not found(train(fake_clock))


@pytest.mark.parametrize(
    ("fault", "path", "cause"),
    [
        ({"layer": lambda step: 780 * (step == 17)}, "model.1.inner", "in model.1.inner."),
        ({"root": lambda step: 780 * (step == 17)}, "(cell)", "in (cell)."),
        ({"loader": lambda step: 780 * (step == 17)}, "batches", "waiting for the loader"),
        ({"size": lambda step: 90 if step == 17 else 1}, "model.1.inner", "[90] instead of [1]"),
    ],
)
def test_a_slow_step_is_named_with_its_row_and_cause(fake_clock, fault, path, cause):
    finding = found(train(fake_clock, **fault))["slow_step"]
    assert (finding.step, finding.path) == (17, path)
    assert "Step 17" in finding.title and "30.0 ms" in finding.evidence
    assert cause in finding.evidence and "Also" not in finding.evidence
    assert finding.cost_ms == pytest.approx(780, rel=0.03) and finding.saving_ms is None


@pytest.mark.parametrize(("where", "path"), [("root", "(cell)"), ("layer", "model.1.inner")])
def test_a_stall_in_the_last_step_is_told_from_what_follows_the_loop(fake_clock, where, path):
    finding = found(train(fake_clock, **{where: lambda step: 400 * (step == 19)}))["slow_step"]
    assert (finding.step, finding.path) == (19, path)
    assert finding.cost_ms == pytest.approx(400, rel=0.03)


@pytest.mark.parametrize("stall", [0, 2000])
def test_saving_and_evaluating_after_the_loop_is_no_slow_step(fake_clock, stall):
    model, optimizer = Loops(fake_clock).trained(ms=30)
    with nbprof.profile() as p, torch.no_grad():
        for step in range(8):
            fake_clock.spend(stall * (step == 7))
            model(torch.ones(1))
            optimizer.step()
        fake_clock.spend(1000)
        model(torch.ones(1))
    assert ("slow_step" in found(p)) == bool(stall)


@pytest.mark.parametrize("steps", [slice(2, 4), slice(2, 8), slice(1, None, 5)])
def test_a_stall_in_a_step_that_was_only_timed(fake_clock, steps):
    assert not found(train(fake_clock, steps=steps))
    stall = {"layer": lambda step: 2000 * (step == 13)}
    finding = found(train(fake_clock, steps=steps, **stall))["slow_step"]
    assert finding.step == 13 and "--steps 13:14" in finding.action
    assert finding.cost_ms == pytest.approx(2000)


@pytest.mark.parametrize("where", ["root", "layer"])
def test_an_extra_call_of_the_model_does_not_hide_a_stall(fake_clock, where):
    extra = lambda step: step == 9  # noqa: E731
    assert not found(train(fake_clock, extra=extra))
    stalled = train(fake_clock, extra=extra, **{where: lambda step: 2000 * (step == 9)})
    assert found(stalled)["slow_step"].step == 9


def test_closing_the_loader_is_no_slow_step(fake_clock):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from torch.ones(8, 1)
            fake_clock.spend(500)

    model = fake_clock.layer(30)
    with nbprof.profile() as p:
        for batch in DataLoader(Stream()):
            model(batch)
    assert p.steps.cpu_ms.iloc[-1] > 500 and "slow_step" not in found(p)


def test_a_stall_in_the_cells_own_code_is_said_once(fake_clock):
    p = train(fake_clock, root=lambda step: 3000 * (step == 9))
    assert [finding.rule for finding in p.findings] == ["slow_step"]


@pytest.mark.parametrize("stall", [0, 2000])
def test_the_step_that_waits_for_all_of_the_workers_is_not_slow(fake_clock, stall):
    p = train(fake_clock, loader=lambda step: 200 * (step % 4 == 0) + stall * (step == 9))
    p.details.loc[p.df.kind == "data", "extra_repr"] = "Images, num_workers=4"
    finding = found(p).get("slow_step")
    assert (finding and (finding.step, "Also" in finding.evidence)) == (
        (9, False) if stall else None
    )


def test_one_extra_call_on_a_large_batch_or_of_another_model_is_no_slow_step():
    # Allocations are placed by Kineto's clock, so these times are real.
    model = Does(lambda self, x: time.sleep(0.01 * len(x)) or x * self.weight)
    model.weight, scorer = nn.Parameter(torch.ones(1)), Does(lambda _, x: time.sleep(0.3))
    optimizer, small, large = torch.optim.SGD(model.parameters()), torch.ones(1), torch.ones(30)
    with nbprof.profile() as p:
        for step in range(12):
            model(small)
            if step in (4, 8):
                model(large) if step == 4 else scorer(small)
            optimizer.step()
    assert "slow_step" not in found(p)


def test_a_long_garbage_collection_is_the_cause_until_the_objects_are_frozen(fake_clock):
    class Cycle:
        def __del__(self):
            fake_clock.spend(400)

    def loop(freeze):
        gc.collect(1)
        kept = [Cycle()]
        kept[0].me = kept[0]
        freeze()
        return train(fake_clock, layer=lambda s: s == 9 and (kept.clear(), gc.collect(1), 0)[-1])

    gc.disable()
    try:
        assert "garbage collection took 400 ms" in found(loop(list))["slow_step"].evidence
        assert not found(loop(gc.freeze))
    finally:
        gc.unfreeze()
        gc.enable()


def test_a_recompile_is_the_cause():
    torch._dynamo.reset()
    backend = lambda graph, _: time.sleep(0.2) or graph  # noqa: E731
    model = torch.compile(mlp(), backend=backend, dynamic=False)
    with nbprof.profile() as p:
        for step in range(8):
            model(torch.ones(3 if step == 5 else 2, 8))
    finding = found(p)["slow_step"]
    assert finding.step == 5 and "where a recompile took" in finding.evidence
    assert p.select(steps=5).compiles.kind.tolist() == ["recompile"]


def test_validation_and_a_second_prompt_are_not_slow_steps(fake_clock):
    model, optimizer = Loops(fake_clock).trained(ms=30)
    with nbprof.profile() as validated, torch.no_grad():
        for step in range(12):
            for _ in range(20 if step == 6 else 1):
                model(torch.ones(1))
            optimizer.step()
    reader = Does(lambda _, x: fake_clock.spend(10 * len(x)))
    with nbprof.profile() as generated:
        for length in [40, 1, 1, 1, 1, 50, 1, 1, 1]:
            reader(torch.ones(length))
    assert not found(validated) and not found(generated)


def test_a_slow_generator_is_time_between_steps(fake_clock):
    finding = found(train(fake_clock, root=lambda step: 40))["between_steps"]
    assert finding.path == "(cell)" and "40.0 ms of a typical step's 70.0 ms" in finding.evidence
    assert finding.cost_ms == pytest.approx(800) and finding.saving_ms is None


def leaky(keep, device="cpu", every=1, then=lambda step: None):
    model, kept = mlp(64, 2048).to(device), []
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.ones(256, 64, device=device)
    with nbprof.profile() as p:
        for step in range(13):
            model(x[:8]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % every == 0:
                kept.append(keep(model(x).sum()))
            then(step)
    assert p.summary.memory[device].activation_bytes < 3 * MIB
    return found(p)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kept_losses_are_a_leak_and_no_reason_to_checkpoint(device):
    findings = leaky(lambda loss: loss, device)
    assert "checkpoint" not in findings and findings["memory_growth"].path == "model.1"
    assert findings["memory_growth"].evidence.startswith("2.00 MiB more stays alive per step")
    assert "memory_growth" not in leaky(lambda loss: loss.item(), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [MIB // 16, 64 * MIB])
@pytest.mark.parametrize("at", [2, 6, 10])
def test_releasing_an_older_tensor_neither_shrinks_nor_hides_a_leak(device, size, at):
    older = {at: torch.empty(size, dtype=torch.uint8, device=device)}
    findings = leaky(lambda loss: loss, device, then=lambda step: older.pop(step, None))
    assert findings["memory_growth"].evidence.startswith("2.00 MiB more stays alive per step")


@pytest.mark.gpu
@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("until", range(4, 25, 4))
def test_replacing_older_tensors_on_a_gpu_is_no_leak(every, until):
    model, x = nn.Linear(1, MIB // 4).cuda(), torch.ones(1, 1, device="cuda")
    with torch.no_grad():
        buffer = {step: model(x) for step in range(0, until, every)}
        with nbprof.profile() as p:
            for step in range(24):
                if step in buffer:
                    buffer[step] = model(x)
                else:
                    model(x)
    assert p.steps.cuda_live_bytes.abs().max() <= MIB and "memory_growth" not in found(p)


@pytest.mark.parametrize("addresses", [True, False])
@pytest.mark.parametrize("emptied_at", [6, None])
def test_a_list_that_is_emptied_is_no_leak_in_a_trace(addresses, emptied_at, tmp_path):
    model, kept, path = nn.Linear(1, MIB // 4), [], tmp_path / "trace.json"
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as recorded:
        for step in range(13):
            with torch.profiler.record_function(f"ProfilerStep#{step}"):
                kept.append(model(torch.ones(1, 1)))
                if step == emptied_at:
                    kept.clear()
    recorded.export_chrome_trace(str(path))
    trace = json.loads(path.read_text())
    if not addresses:
        for event in trace["traceEvents"]:
            event.get("args", {}).pop("Addr", None)
    path.write_text(json.dumps(trace))
    assert ("memory_growth" in found(nbprof.load(path))) == (emptied_at is None)


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("mib", [8, 12, 64])
@pytest.mark.parametrize(("made", "released"), [(0, 3), (0, 12), (0, 20), (1, 12), (6, 18)])
def test_releasing_a_tensor_of_the_cell_neither_hides_a_leak_nor_makes_one(
    leaks, mib, made, released
):
    model, x, kept = nn.Linear(1, MIB // 4), torch.ones(1, 1), []
    with torch.no_grad(), nbprof.profile() as p:
        for step in range(24):
            if step == made:
                scratch = torch.empty(mib * MIB, dtype=torch.uint8)
            if step == released:
                del scratch
            kept += [model(x)][:leaks]
    finding = found(p).get("memory_growth")
    assert (finding and (finding.path, finding.evidence[:8])) == (
        ("model", "1.00 MiB") if leaks else None
    )


@pytest.mark.parametrize(("limit", "left"), [(8, 0), (14, 0), (12, 6)])
def test_a_list_that_is_cut_back_is_no_leak(limit, left):
    model, x, kept = nn.Linear(1, MIB // 4), torch.ones(1, 1), []
    with torch.no_grad(), nbprof.profile() as p:
        for _ in range(27):
            kept.append(model(x))
            if len(kept) == limit:
                del kept[left:]
    assert "memory_growth" not in found(p)


@pytest.mark.parametrize("bounded", [False, True])
def test_a_tensor_that_a_module_grows_in_training_is_no_cache(bounded):
    def forward(self, x):
        out = self.layer(x)
        self.seen = torch.cat([self.seen[-1:] if bounded else self.seen, out.detach()])
        return out

    model = Does(forward, layer=nn.Linear(1, MIB // 4), seen=torch.ones(1, MIB // 4))
    with nbprof.profile() as p:
        for _ in range(10):
            model(torch.ones(1, 1)).sum().backward()
    finding = found(p).get("memory_growth")
    assert (finding and (finding.path, "torch.cat" in finding.action)) == (
        None if bounded else ("model", True)
    )


def test_ever_larger_batches_in_training_are_no_leak():
    model = nn.Linear(1, MIB // 4)
    with nbprof.profile() as p:
        for size in range(1, 11):
            out = model(torch.ones(size, 1))
            out.sum().backward()
    assert p.steps.cpu_live_bytes.diff().median() == MIB and "memory_growth" not in found(p)


@pytest.mark.parametrize("leaks", [False, True])
def test_an_optimizers_history_is_no_leak_but_what_its_closure_keeps_is(leaks):
    model, x, y, kept = mlp(128, 256), torch.randn(256, 128), torch.randn(256, 128), []
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        kept.extend([model(x)][:leaks])
        return loss

    with nbprof.profile(model) as p:
        for _ in range(8):
            optimizer.step(closure)
    assert p.steps.cpu_live_bytes.diff().min() > MIB / 2
    finding = found(p).get("memory_growth")
    assert (finding and finding.path[:5]) == ("model" if leaks else None)


def test_a_leak_in_every_third_step_is_found():
    assert leaky(lambda loss: loss, every=3)["memory_growth"].path == "model.1"


class Cached(nn.Module):
    def __init__(self, as_list):
        super().__init__()
        self.key, self.head = nn.Linear(1, MIB // 4), nn.Linear(1, MIB // 8)
        self.as_list, self.keys = as_list, []

    def forward(self, x):
        self.keys.append(self.key(x))
        whole = torch.cat(self.keys)
        self.keys = self.keys if self.as_list else [whole]
        return self.head(whole[-1:, :1])


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("leaks", [False, True])
def test_a_growing_cache_is_no_leak_but_what_grows_beside_it_is(as_list, leaks):
    model, kept = Cached(as_list), []
    with nbprof.profile() as p, torch.no_grad():
        for _ in range(10):
            kept += [model(torch.ones(1, 1))][:leaks]
    finding = found(p).get("memory_growth")
    assert (finding and (finding.path, finding.evidence[:7])) == (
        ("model.head", "512 KiB") if leaks else None
    )


def test_transformers_cache_is_no_leak():
    config = transformers.GPT2Config(
        n_layer=2, n_embd=128, n_head=2, vocab_size=8000, eos_token_id=None, bos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    with nbprof.profile() as p:
        model.generate(torch.ones(64, 4, dtype=torch.long), max_new_tokens=14, pad_token_id=0)
    assert len(p.steps) == 14 and p.steps.cpu_live_bytes.diff()[1:-1].min() > 100_000
    assert "memory_growth" not in found(p)
    assert "input_ids=[64, 4]" in p.steps.input_shapes[0] and "[64, 1]" in p.steps.input_shapes[1]
    assert "first" in str(p).split() and "median" in str(p)


def test_workers_are_not_advised_for_samples_in_memory():
    samples = torch.ones(12_000, 2)

    def advice(batches):
        model = mlp(2)
        with nbprof.profile(memory=False) as p, torch.no_grad():
            for (batch,) in batches:
                model(batch)
        return found(p).get("data_wait")

    action = advice(DataLoader(TensorDataset(samples), 4000)).action
    assert "slice each batch" in action and "num_workers" not in action
    assert not advice((batch,) for batch in samples.split(4000))


def test_workers_are_not_advised_for_a_pipelines_list(fake_clock):
    class Slowly(transformers.Pipeline):
        _load_tokenizer = _load_processor = _load_image_processor = _load_feature_extractor = False

        def _sanitize_parameters(self):
            return {}, {}, {}

        def preprocess(self, text):
            fake_clock.spend(20)
            return {"input_ids": torch.ones(1, len(text), dtype=torch.long)}

        def _forward(self, inputs):
            return self.model(**inputs)

        def postprocess(self, outputs):
            return 0

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=4)
    pipeline = Slowly(transformers.GPT2Model(config), device="cpu")
    with nbprof.profile() as p:
        pipeline(["one", "two", "six"])
    action = found(p)["data_wait"].action
    assert "pipeline's own loader" in action and "num_workers" not in action
