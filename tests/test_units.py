import pytest

from nbprof.units import format_interval


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (1.24, 1.36, "+24% to +36%"),
        (0.999, 1.02, "0% to +2%"),
        (0.01, 0.02, "-99% to -98%"),
        (2.95, 16.2, "3.0× to 16×"),
        (0.0021, 0.0042, "0.0021× to 0.0042×"),
        (0.004, 0.02, "0.0040× to 0.020×"),
        (1.3, 1.3, "+30%"),
        (1e-9, 1e-8, "<0.0001×"),
        (500, 1e6, "500× to >9999×"),
        (0, float("inf"), "0× to ∞"),
        (float("nan"), float("nan"), "–"),
    ],
)
def test_both_ends_of_an_interval_are_percentages_or_both_are_factors(low, high, text):
    assert format_interval(low, high) == text
