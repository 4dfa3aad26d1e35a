"""One loop, with a setting for each fault that can be planted in it and for each remedy."""

import gc
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

from tests.benchmarks.advice.models import MODELS

MIB = 2**20
#: The time to read or to decode one batch.
LOAD_S = 0.02
STALL_S = 0.6


@dataclass(frozen=True)
class Job:
    model: str
    batch: int = 4
    steps: int = 10
    epochs: int = 1
    #: The name of a class in torch.optim. With none, the loop only predicts.
    optimizer: str | None = "SGD"
    fused: bool = False
    #: The optimizer steps once for this many batches.
    accumulate: int = 1
    #: Whether what is never trained records gradients.
    unused_graph: bool = False
    teacher: bool = False
    #: "ready", "generator", or a DataLoader over "memory", "files", "stream" or "encoded" samples.
    data: str = "ready"
    workers: int = 0
    persistent: bool = False
    #: How long a worker takes to start.
    start_s: float = 0.0
    #: Whether a stream's workers each read a part of it.
    sharded: bool = False
    #: "longer" makes each batch larger than the last, "outlier" makes one huge, and "ragged"
    #: cycles through three sizes.
    sizes: str = "equal"
    #: What piles up: "outputs", validation "losses", "recent" outputs, or a module's "history".
    keeps: str | None = None
    #: Whether a large tensor is made before the loop, and released half way through.
    scratch: bool = False
    validate_every: int = 0
    #: The step in which the loop's own code stalls.
    stall_at: int | None = None
    #: Whether one step collects garbage among many objects, and whether those are frozen.
    collects: bool = False
    frozen: bool = False
    #: What an extra module does: "wait" once, "loop" in Python, "pairs" or "branch" on a value.
    extra: str | None = None
    #: Whether the model is given one sample at a time.
    one_by_one: bool = False
    compiled: bool = False
    dynamic: bool = False
    #: Code to run once on the model.
    code: str = ""
    # How it is profiled.
    warm: bool = True
    ops: bool = False
    lines: bool = False
    recorded: slice | None = None


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Samples(Dataset):
    def __init__(self, samples, load, seconds):
        self.samples, self.load, self.seconds = samples, load, seconds

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.load(self.seconds)
        return (self.samples[index],)


class Stream(IterableDataset):
    def __init__(self, samples, sharded):
        self.samples, self.sharded = samples, sharded

    def __iter__(self):
        worker = get_worker_info() if self.sharded else None
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.samples[index] for index in range(first, len(self.samples), stride))


class Extra(nn.Module):
    """Passes its input on, and on the way does what the job asks for."""

    def __init__(self, job):
        super().__init__()
        self.job, self.history = job, None
        self.has_waited = job.extra != "wait"

    def forward(self, x):
        if not self.has_waited:
            time.sleep(STALL_S)
            self.has_waited = True
        if self.job.extra == "loop":
            self.table = [[abs(i - j) for i in range(800)] for j in range(800)]  # planted
        if self.job.extra == "pairs":
            self.spread = torch.zeros(3000, 3000).max()  # planted
        if self.job.keeps in ("history", "short history"):
            earlier = [] if self.history is None else [self.history]
            if self.job.keeps == "short history":
                earlier = [past[-len(x) :] for past in earlier]
            self.history = torch.cat([*earlier, x.detach()])
        return x


class Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Where(nn.Module):
    def forward(self, x):
        return torch.where(x.sum() > 0, x, -x)


class Loop:
    """A job that is ready to run. Calling it returns how many samples it went through."""

    def __init__(self, job):
        torch.manual_seed(0)
        self.job, kind = job, MODELS[job.model]
        self.model, self.extra = kind.make().train(bool(job.optimizer)), Extra(job)
        self.teacher = kind.make().eval() if job.teacher else None
        if job.extra in ("branch", "where"):
            self.model.extend((Branch if job.extra == "branch" else Where)() for _ in range(8))
        exec(job.code, {"model": self.model, "loop": self})
        if job.compiled:
            torch._dynamo.reset()
            self.model.compile(backend="eager", dynamic=job.dynamic)
        if job.optimizer:
            options = {"max_iter": 2} if job.optimizer == "LBFGS" else {}
            options |= {"fused": True} if job.fused else {}
            make = getattr(torch.optim, job.optimizer)
            self.optimizer = make(self.model.parameters(), lr=1e-3, **options)
        sizes = [job.batch] * job.steps
        if job.sizes == "longer":
            sizes = [job.batch + step for step in range(job.steps)]
        elif job.sizes == "ragged":
            sizes = [job.batch + step % 3 for step in range(job.steps)]
        elif job.sizes == "outlier":
            sizes[job.steps // 2] *= 40
        self.ready = [(kind.samples(size),) for size in sizes]
        self.loader = self._loader()
        if job.warm:
            self._step(self.model, self.ready[0][0], 0)

    def _loader(self):
        job, samples = self.job, torch.cat([batch for (batch,) in self.ready])
        if job.data in ("ready", "generator"):
            return None
        load = spin if job.data == "encoded" else time.sleep
        dataset = Samples(samples, load, 0 if job.start_s else LOAD_S / job.batch)
        if job.data == "memory":
            dataset = TensorDataset(samples)
        elif job.data == "stream":
            dataset = Stream(dataset, job.sharded)
        return DataLoader(
            dataset,
            job.batch,
            num_workers=job.workers,
            persistent_workers=job.persistent,
            worker_init_fn=lambda _: time.sleep(job.start_s),
        )

    def _batches(self):
        for _ in range(self.job.epochs):
            for (batch,) in self.ready if self.loader is None else self.loader:
                if self.job.data == "generator":
                    time.sleep(LOAD_S)  # planted
                yield batch

    def _predict(self, model, batch):
        pieces = batch.split(1) if self.job.one_by_one else [batch]
        outputs = [getattr(out, "logits", out) for out in map(model, pieces)]
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        has_extra = self.job.extra in ("wait", "loop", "pairs") or "history" in str(self.job.keeps)
        return self.extra(output) if has_extra else output

    def _step(self, model, batch, step):
        job = self.job
        if not job.optimizer:
            with torch.set_grad_enabled(job.unused_graph):
                return self._predict(model, batch)

        def backward():
            output, teacher = self._predict(model, batch), self.teacher
            if teacher:
                with torch.set_grad_enabled(job.unused_graph):
                    target = self._predict(teacher, batch)
                output = output - target.detach()
            loss = output.square().mean()
            loss.backward()
            return loss, output.detach()

        if job.optimizer == "LBFGS":
            return self.optimizer.step(lambda: self.optimizer.zero_grad() or backward()[0])
        _, output = backward()
        if (step + 1) % job.accumulate == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return output

    def __call__(self):
        job, model, kept, count = self.job, self.model, [], 0
        scratch = [torch.empty(24 * MIB, dtype=torch.uint8)] if job.scratch else []  # planted
        for step, batch in enumerate(self._batches()):
            if step == job.stall_at:
                time.sleep(STALL_S)  # planted
            if step == job.steps // 2:
                scratch.clear()
                if job.collects:
                    gc.collect()
            output = self._step(model, batch, step)
            count += len(batch)
            if job.keeps in ("outputs", "recent"):
                kept = [*kept[-1:], output] if job.keeps == "recent" else [*kept, output]
            if job.validate_every and step % job.validate_every == 0:
                with torch.set_grad_enabled(job.keeps == "losses"):
                    kept.append(self._predict(model, batch).square().mean())
        self.kept = kept
        return count


@contextmanager
def prepared(job):
    """The job's loop. Only a job that is about the garbage collector has it search old objects."""
    loop = Loop(job)
    with ExitStack() as undo:
        if job.collects and not job.frozen:
            gc.unfreeze()
            undo.callback(gc.freeze)
        else:
            gc.freeze()
        yield loop
