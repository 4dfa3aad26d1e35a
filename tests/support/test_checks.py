"""The checks themselves can fail."""

import math

import pytest

from nbprof.model import schema
from tests.support.checks import assert_adds_up
from tests.support.synthetic import NET, make_profile


@pytest.mark.parametrize(
    ("rows", "columns", "value"),
    [
        (slice(None), list(schema.TIME_COLUMNS), math.nan),
        (3, ["cpu_ms", "cpu_self_ms", "cpu_fwd_ms", "cpu_bwd_ms"], math.nan),
        (3, ["cuda_ms"], 1.0),
        (3, ["cpu_self_ms"], 99.0),
    ],
)
def test_a_table_that_is_missing_or_off_does_not_add_up(rows, columns, value):
    profile = make_profile(NET)
    assert_adds_up(profile)
    profile.df.loc[rows, columns] = value
    with pytest.raises(AssertionError):
        assert_adds_up(profile)
