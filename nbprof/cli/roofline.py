"""The roofline's options, for `nbprof` and `nbprof show`."""

from __future__ import annotations

import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from nbprof.data import ProfileData
from nbprof.result import Profile
from nbprof.ui import markdown, text
from nbprof.ui.features.roofline import in_full


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--roofline", action="store_true", help="print what bounds each row, not the tree"
    )
    for flag, what in (("--peak-flops", "FLOPs"), ("--bandwidth", "bytes")):
        explanation = f"the most {what} a second that the device can manage, such as 2e12"
        parser.add_argument(flag, metavar="N", type=_rate, help=explanation)


def _rate(word: str) -> float:
    with suppress(ValueError):
        if 0 < float(word) < math.inf:
            return float(word)
    raise ArgumentTypeError(f"{word!r} is not a number above 0, such as 2e12")


def is_wanted(options: Namespace) -> bool:
    return bool(options.roofline or options.peak_flops or options.bandwidth)


def keep_limits(profile: Profile, options: Namespace) -> None:
    """Raises `ProfileError` if a roofline is wanted and the profile cannot have one."""
    if is_wanted(options):
        profile.roofline(options.peak_flops, options.bandwidth, keep=True)


def render(profile: ProfileData, options: Namespace) -> str:
    listing, remarks = in_full(profile, options.depth)
    if options.markdown:
        return "\n\n".join([markdown.render_listing(listing), *remarks])
    return "\n".join([text.render_listing(listing, sys.maxsize), "", *remarks])
