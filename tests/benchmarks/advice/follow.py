"""Does what a finding or a forecast says, and judges what came of it."""

import re
import statistics
import time
from dataclasses import replace
from enum import Enum
from pathlib import Path

import nbprof
from tests.benchmarks.advice.job import prepared
from tests.benchmarks.advice.models import MODELS

#: A change of less than this share is none, and a forecast may be off by as much.
MARGIN = 0.10
ROUNDS = 3
_SCHEDULER = Path("/proc/thread-self/schedstat")


class Outcome(Enum):
    HELPED = "Helped"
    NOTHING = "Did nothing"
    HARM = "Did harm"
    FALSE_ALARM = "False alarms"
    MISSED = "Missed"
    REFUSED = "Refused"


def _keep_less(job, _):
    return {"keeps": {"outputs": None, "losses": None}.get(job.keeps, job.keeps)}


def _in_memory(job, _):
    return {"data": "ready"} if job.data == "memory" else {}


def _if_they_wait(job, _):
    return {"workers": job.workers + 2} if job.data in ("files", "stream") else {}


def _prepared_before(job, _):
    return {"data": "ready"} if job.data in ("generator", "encoded") else {}


def _steps(_, match):
    return {"recorded": slice(int(match[1]), int(match[2]))}


#: The words of a piece of advice, and the settings that a reader of them would change. Advice is
#: followed by its words alone, so the right rule with the wrong advice does not help.
REMEDIES = {
    r"Raise num_workers from \d+ to at most (\d+)": lambda _, m: {"workers": min(int(m[1]), 4)},
    r"num_workers(?:=| from \d+ to )(\d+)": lambda _, m: {"workers": int(m[1])},
    r"more workers help only if they wait": _if_they_wait,
    r"get_worker_info": {"sharded": True},
    r"persistent_workers=True": {"persistent": True},
    r"slice each batch": _in_memory,
    r"(them|once,) before the loop": _prepared_before,
    r"fused=True": {"fused": True},
    r"step less often": {"accumulate": 4},
    r"Run it under .*no_grad": {"unused_graph": False},
    r"Keep loss\.item": _keep_less,
    r"latest entries": lambda job, _: {"keeps": "short history"} if job.keeps == "history" else {},
    r"gc\.freeze": {"frozen": True},
    r"Limit the size of the inputs": {"sizes": "equal"},
    r"batch the inputs": {"one_by_one": False},
    r"dynamic=True|`compiles` has the reason": {"dynamic": True},
    r"torch\.where": lambda job, _: {"extra": "where"} if job.extra == "branch" else {},
    r"--warmup": {"warm": True},
    r"again with --lines": {"lines": True},
    r"--steps (\d+):(\d+)": _steps,
}


def profiled(job):
    options = {"ops": job.ops, "lines": job.lines, "steps": job.recorded}
    with prepared(job) as loop, nbprof.profile(**options) as p:
        loop()
    return p


def _clock():
    """Wall time, less this thread's waits for a core where Linux tells them."""
    waited = int(_SCHEDULER.read_text().split()[1]) / 1e9 if _SCHEDULER.exists() else 0
    return time.perf_counter() - waited


def _timed(job):
    with prepared(job) as loop:
        start = _clock()
        samples = loop()
        return _clock() - start, samples


def _peak(p):
    return p.summary.memory["cpu"].peak_bytes


def _judged(ratio, what):
    outcome = Outcome.HELPED if ratio < 1 - MARGIN else Outcome.NOTHING
    return Outcome.HARM if ratio > 1 + MARGIN else outcome, f"{what} {ratio - 1:+.0%}"


def follow(job, p, finding):
    """The outcome of the finding's advice, and a few words on what was measured."""
    changes = {"code": f"{job.code}\n{finding.code}"} if finding.code else {}
    for words, remedy in REMEDIES.items():
        if match := re.search(words, finding.action):
            changes |= remedy(job, match) if callable(remedy) else remedy
    changed = replace(job, **changes)
    if changed == job:
        return Outcome.NOTHING, "it changes nothing in this job"
    try:
        if changed.lines or changed.recorded != job.recorded:
            return _leads_to_the_line(changed, finding)
        if (finding.saving_ms or finding.cost_ms) is None:
            return _judged(_peak(profiled(changed)) / _peak(p), "peak")
        return _compare_times(job, changed)
    except Exception as error:
        return Outcome.HARM, repr(error)


def _compare_times(job, changed):
    """Without the profiler, in turn."""
    ratios = []
    for round_ in range(ROUNDS):
        order = 1 if round_ % 2 else -1
        (before, samples), (after, new_samples) = [*map(_timed, [job, changed][::order])][::order]
        if new_samples != samples and changed.sizes == job.sizes:
            return Outcome.HARM, f"{new_samples} samples instead of {samples}"
        ratios.append(after / before)
    return _judged(statistics.median(ratios), "time")


def _leads_to_the_line(job, finding):
    """Advice to profile again helps if that, or the advice that follows, names the planted line."""
    p = profiled(job)
    if not job.lines:
        p = profiled(replace(job, lines=True)) if "--lines" in _advice_on(p) else p
    figure = "cpu_at_peak_bytes" if finding.cost_bytes else "cpu_fwd_ms"
    by_line = p.lines.groupby("source")[figure].sum()
    if len(by_line) and by_line.idxmax().endswith("# planted"):
        return Outcome.HELPED, "the planted line comes first"
    return Outcome.NOTHING, "the planted line does not come first"


def _advice_on(p):
    return " ".join(finding.action for finding in p.findings)


def try_forecasts(job):
    """Yields each kind of forecast, with its outcome. A peak above the one promised is harm."""
    p, block = profiled(job), MODELS[job.model].block
    trials = {"forecast(batch=)": lambda: _try_forecast(job, p.forecast(batch=3))}
    if block:
        trials["forecast(checkpoint=)"] = lambda: _try_forecast(job, p.forecast(block))
    trials["fit"] = lambda: _try_fit(job, p)
    for name, trial in trials.items():
        try:
            yield from ((name, *result) for result in trial())
        except nbprof.ProfileError as error:
            yield name, Outcome.REFUSED, str(error)
        except Exception as error:
            yield name, Outcome.HARM, repr(error)


def _try_forecast(job, forecast):
    changed = replace(job, batch=round(forecast.batch * job.batch), code=forecast.code)
    error = _peak(profiled(changed)) / forecast.peak_bytes - 1
    outcome = Outcome.HELPED if abs(error) <= MARGIN else Outcome.NOTHING
    yield Outcome.HARM if error > MARGIN else outcome, f"{error:+.1%} from the forecast"


def _try_fit(job, p):
    """Each way that is offered to need a quarter of the peak less."""
    budget = p.summary.memory["cpu"].total_bytes - _peak(p) / 4
    fit = p.fit(budget)
    ways = [{"batch": int(fit.batch * job.batch)}] if fit.batch * job.batch >= 1 else []
    for way in ways + [{"code": fit.forecast.code}] * bool(fit.checkpoint):
        spare = budget - profiled(replace(job, **way)).summary.memory["cpu"].total_bytes
        outcome = Outcome.HELPED if spare >= 0 else Outcome.HARM
        yield outcome, f"by {next(iter(way))}, {spare:,.0f} of {budget:,.0f} bytes to spare"
