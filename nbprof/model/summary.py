"""Plain records of what holds for a whole profile rather than for one row."""

from __future__ import annotations

from dataclasses import dataclass, field

from nbprof.model.memory import AllocatorMemory, MemoryCauses, PostMortem, ProcessMemory
from nbprof.units import format_bytes, format_ms

#: Values of `Summary.device_timing`: a tracer's kernels, a wait at each change of row, the time of
#: each step's graphs, and no way at all.
BY_KERNELS, BY_WAITS, BY_GRAPHS, UNTIMED = "kernels", "waits", "graphs", "none"
#: `Failure.type` of a profile that was recovered after its process had died.
KILLED = "Killed"


@dataclass
class MemoryBudget:
    """The cell's peak on one kind of device, beside the usual owners of memory.

    The peak is a rise above the level at the start of the cell, so it leaves out parameters and
    optimizer state that are older. `total_bytes` has them too.
    """

    #: The highest rise above the cell's starting level.
    peak_bytes: float
    #: When the peak came, on the cell's clock.
    peak_ms: float | None = None
    #: The row that was running at the peak.
    peak_path: str | None = None
    #: The size of the parameters.
    parameter_bytes: float | None = None
    #: The full size of the gradients, whether or not they existed at the peak.
    gradient_bytes: float | None = None
    #: The size of the optimizers' state.
    optimizer_bytes: float | None = None
    #: What forward kept for the backward pass.
    activation_bytes: float | None = None
    #: What the device held below the starting level.
    older_bytes: float | None = None
    #: How much of that is the models' inputs, and so would grow with the batch.
    older_input_bytes: float | None = None
    #: The same for evaluation, which has a batch size of its own.
    older_eval_input_bytes: float | None = None
    #: The total without the older tensors that are not the models' own, such as a GPU may hold.
    own_total_bytes: float | None = None
    #: All that the device held at its fullest: `peak_bytes` plus `older_bytes`.
    total_bytes: float | None = None
    #: The parameters' share of the total.
    peak_parameter_bytes: float | None = None
    #: The gradients' share of the total.
    peak_gradient_bytes: float | None = None
    #: The optimizer state's share of the total.
    peak_optimizer_bytes: float | None = None
    #: The activations' share of the total.
    peak_activation_bytes: float | None = None


@dataclass
class Failure:
    """The exception that ended the profiled code, and the row that was running."""

    type: str
    message: str
    path: str | None = None
    out_of_memory: bool = False
    post_mortem: PostMortem | None = None


@dataclass(frozen=True)
class Limit:
    """The most that a kind of device can do in a second."""

    device: str
    #: "bandwidth" for bytes, or a dtype such as "float32" for FLOPs.
    kind: str
    per_second: float


@dataclass
class Summary:
    """Figures for the header. `None` means not measured."""

    #: "live", "trace" or "csv".
    source: str = "live"
    wall_ms: float | None = None
    #: The estimated part of `wall_ms` that is the profiler's own cost.
    overhead_ms: float | None = None
    #: Per GPU, such as "cuda:0", the time during which at least one kernel ran.
    gpu_busy_ms: dict[str, float] = field(default_factory=dict)
    #: The kind of device that the `cuda_` columns are about, as in `torch.device.type`.
    accelerator: str = "cuda"
    #: How its time was taken.
    device_timing: str = BY_KERNELS
    #: How many steps the table covers.
    steps: int = 0
    #: How many runs the table is the mean of.
    runs: int = 1
    #: In profiles that earlier versions stored, how long each run's threads waited for a core.
    cpu_wait_ms: list[float] = field(default_factory=list)
    #: Time that torch.compile spent compiling.
    compile_ms: float = 0.0
    #: Models whose second call had other input shapes than their first, as in `generate()`.
    varying_inputs: list[str] = field(default_factory=list)
    #: Set when a backward pass may have run where it could not be split by module.
    backward_incomplete: bool = False
    #: Keyed by "cpu" and "cuda", for those that were measured.
    memory: dict[str, MemoryBudget] = field(default_factory=dict)
    #: Why a group of columns is missing, by a key such as "cuda", "memory" or "flops".
    #: Each sentence is also in the profile's notes.
    missing: dict[str, str] = field(default_factory=dict)
    #: What the timeline leaves out, if it is a sample. The sentence is also in the notes.
    timeline_note: str | None = None
    failure: Failure | None = None
    #: Why no forecast can be made although memory was recorded, and what would settle it.
    no_forecast: str | None = None
    #: Whether the tree was limited to the models that the user gave.
    given_models: bool = False
    #: Set when the process was one of a torch.distributed job.
    rank: int | None = None
    world_size: int | None = None
    #: For each run, the pages of fresh memory that it touched. Empty where that is not known.
    page_faults: tuple[int, ...] = ()
    #: The largest share of the time for which one of torch's worker threads waited for a core.
    worker_preempted_share: float | None = None
    #: A random name that two profiles share if their runs took turns.
    pairing: str | None = None
    #: How far the outputs of those two differ, where they could be paired.
    output_error: float | None = None
    #: What ends a step: "model", "optimizer", "trainer" (also `ProfilerStep`) or "hand".
    step_source: str | None = None
    #: How long the code stood still while nbprof summed events, at its end too. It is in no figure.
    pause_ms: float | None = None
    #: The part of the run that the table covers, such as "steps 3 to 5", if it is not all.
    covers: str | None = None
    #: The roofline's limits, as far as they have been measured or given.
    limits: tuple[Limit, ...] = ()
    #: A random name of the process that recorded operators. No other measures limits for them.
    process: str | None = None
    #: Whether the code ran on tensors without values, so that its memory is worked out.
    dry: bool = False
    #: The GPU that a dry run was for, and its size.
    card: str | None = None
    card_bytes: float | None = None
    #: For the whole run, also in a selection. A trace or a CSV has none.
    process_memory: ProcessMemory | None = None
    allocator: AllocatorMemory | None = None
    memory_causes: MemoryCauses = field(default_factory=MemoryCauses)

    def device_name(self, device: str = "cuda") -> str:
        """What people call the device behind the "cpu" or the "cuda" columns."""
        return (self.accelerator if device == "cuda" else device).upper()

    def full_device(self) -> str:
        """The kind of device that the run found full, if it ran out of memory."""
        if (failure := self.failure) is None:
            return "cuda" if "cuda" in self.memory else "cpu"
        if failure.post_mortem:
            return failure.post_mortem.device
        is_pythons = failure.type.endswith("MemoryError") and failure.type != "OutOfMemoryError"
        on_host = is_pythons or "CPU" in failure.message or "bad_alloc" in failure.message
        has_device = "cuda" in self.memory or self.accelerator != "cuda"
        has_device |= "CUDA" in failure.message  # Its very first block may have been refused.
        return "cuda" if has_device and not on_host else "cpu"

    def measured_with(self, other: Summary) -> bool:
        """Whether the two profiles' runs took turns, so that the machine's drift hit both."""
        return self.pairing is not None and self.pairing == other.pairing

    def output_error_to(self, other: Summary) -> float | None:
        """How far this profile's outputs are from the other's, if they were compared."""
        return self.output_error if self.measured_with(other) else None


def device_names(*summaries: Summary) -> dict[str, str]:
    """What people call the devices behind the "cpu" and "cuda" columns of these profiles."""
    measured = [summary for summary in summaries if "cuda" not in summary.missing]
    # A profile that used no accelerator has CUDA's name.
    used = measured or [summary for summary in summaries if summary.accelerator != "cuda"]
    names = dict.fromkeys(summary.device_name() for summary in used)
    return {"cpu": "CPU", "cuda": " / ".join(names) or "CUDA"}


@dataclass(frozen=True)
class Finding:
    """One likely cause of wasted time or memory, with what to do about it."""

    #: The name of the rule that spoke, such as "data_wait".
    rule: str
    #: The row that it is about.
    path: str
    #: What is wrong.
    title: str
    #: The figures that show it.
    evidence: str
    #: What to do.
    action: str
    #: The most time that the action could save, where it is known to lead to a saving.
    saving_ms: float | None = None
    #: The same for memory.
    saving_bytes: float | None = None
    #: Python that carries out the action, if it can be pasted.
    code: str = ""
    #: The step that it is about, if it is about one.
    step: int | None = None
    #: In place of a saving: the time that the thing takes, which may simply be the work to be done.
    cost_ms: float | None = None
    #: The same for memory.
    cost_bytes: float | None = None

    @property
    def stake(self) -> str:
        """Such as "saves up to 41.0 ms", or "takes 1.39 s" where no way to a saving is known."""
        is_saving = self.saving_ms is not None or self.saving_bytes is not None
        ms, size = (
            (self.saving_ms, self.saving_bytes) if is_saving else (self.cost_ms, self.cost_bytes)
        )
        amounts = [(ms, format_ms), (size, format_bytes)]
        text = " and ".join(written(value) for value, written in amounts if value is not None)
        return f"{'saves up to' if is_saving else 'takes'} {text}"

    def __str__(self) -> str:
        text = f"{self.title} ({self.path}). {self.evidence} {self.action}"
        return f"{text}\n\n{self.code}" if self.code else text


@dataclass(frozen=True)
class Progress:
    """A running capture, as the live line shows it."""

    elapsed_s: float
    steps: int
    #: Paths and forward self time in milliseconds, largest first.
    hottest: list[tuple[str, float]]
