"""What the benchmarks share: interleaved rounds, and ratios with their spread."""

import gc
import statistics


def interleaved(contenders, rounds):
    """Run each contender once per round, in rotating order, after one round of warm-up."""
    names = list(contenders)
    results = {name: [] for name in names}
    for round_ in range(-1, rounds):
        shift = round_ % len(names)
        for name in names[shift:] + names[:shift]:
            gc.collect()
            result = contenders[name]()
            if round_ >= 0:
                results[name].append(result)
    return results


def ratios(times, baseline):
    """The median of the ratios within a round, and their quartiles."""
    each = [time / base for time, base in zip(times, baseline, strict=True)]
    low, middle, high = statistics.quantiles(each, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f}–{high:.2f})"
