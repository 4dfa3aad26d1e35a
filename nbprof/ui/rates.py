"""Rates and the roofline's limits, as people read them."""

from __future__ import annotations

import math

from nbprof.analysis.limits import BANDWIDTH
from nbprof.analysis.roofline import Roofline
from nbprof.units import MISSING

_PREFIXES = ("", "k", "M", "G", "T", "P")


def format_rate(per_second: float, unit: str) -> str:
    """Such as "96.4 GFLOP/s". Bytes are in powers of ten too, as makers give a bandwidth."""
    if not math.isfinite(per_second):
        return MISSING
    power = sum(per_second >= 999.5 * 1000**n for n in range(len(_PREFIXES) - 1))
    return f"{per_second / 1000**power:.3g} {_PREFIXES[power]}{unit}/s"


def format_intensity(intensity: float) -> str:
    if not math.isfinite(intensity):
        return MISSING
    return f"{intensity:,.0f}" if intensity >= 100 else f"{intensity:.3g}"


def roof(roofline: Roofline) -> str:
    """Such as "96.4 GFLOP/s in float32, 21 GB/s"."""
    limits = {kind: x for (on, kind), x in roofline.limits.items() if on == roofline.device}
    peaks = [f"{format_rate(limits[d], 'FLOP')} in {d}" for d in roofline.dtypes if d in limits]
    return ", ".join([*peaks, format_rate(limits[BANDWIDTH], "B")])
