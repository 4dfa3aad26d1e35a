"""Whether advice holds: plants faults, follows each finding and forecast, and measures.

    python -m tests.benchmarks.advice [NAME ...]

It prints a line for each result, and then the table in docs/findings.md. The exit status is 1 if
any advice did harm, or if there was a false alarm.
"""

import sys
import warnings
from collections import Counter, defaultdict

import torch

from tests.benchmarks.advice.cases import CASES, FORECASTS
from tests.benchmarks.advice.follow import Outcome, follow, profiled, try_forecasts


def results(name):
    """Yields the rule or forecast, the outcome and a remark, for all that nbprof says of a case."""
    if name in FORECASTS:
        yield from try_forecasts(FORECASTS[name])
        return
    job, rule, also = CASES[name]
    p = profiled(job)
    for finding in p.findings:
        if finding.rule == rule or finding.rule in also:
            yield finding.rule, *follow(job, p, finding)
        else:
            yield finding.rule, Outcome.FALSE_ALARM, str(finding)
    if rule and rule not in [finding.rule for finding in p.findings]:
        yield rule, Outcome.MISSED, ""


def table(counts):
    rows = [["Advice", *(outcome.value for outcome in Outcome)], ["---"] + ["---:"] * len(Outcome)]
    named = {f"`{advice}`": counts[advice] for advice in counts}
    for label, row in (named | {"All": sum(counts.values(), Counter())}).items():
        rows.append([label, *(str(row[outcome]) for outcome in Outcome)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(names):
    if unknown := set(names) - {*CASES, *FORECASTS}:
        sys.exit(f"No case is named {min(unknown)}. There are: {' '.join([*CASES, *FORECASTS])}")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = defaultdict(Counter)
    for name in names:
        found = list(results(name))
        for advice, outcome, remark in found:
            counts[advice][outcome] += 1
            print(f"{name:20} {advice:22} {outcome.value:13} {remark}", flush=True)
        if not found:
            print(f"{name:20} silent", flush=True)
    rules = [CASES[name].rule for name in names if name in CASES]
    print(
        f"\n{len(rules) - rules.count(None)} planted faults, {rules.count(None)} healthy loops and "
        f"{len(names) - len(rules)} models for forecasts, on torch {torch.__version__}.\n"
    )
    print(table(counts))
    return any(row[Outcome.HARM] or row[Outcome.FALSE_ALARM] for row in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or [*CASES, *FORECASTS]))
