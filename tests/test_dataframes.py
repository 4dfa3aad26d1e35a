"""The quick way to a DataFrame gives what pandas' own constructor does."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from nbprof.dataframes import from_columns

COLUMNS = {
    "text": np.array(["a", None], dtype=object),
    "count": np.array([1, 2]),
    "nothing": np.array([None, None]),
    "time": np.array([0.5, np.nan]),
    "mixed": np.array(["a", 1], dtype=object),
    "bytes": np.array([1.0, 2.0]),
}


@pytest.mark.parametrize("extra", [{}, {"list": [1, 2]}, {"fixed": np.array(["x", "y"])}])
@pytest.mark.parametrize("length", [0, 2])
def test_it_equals_the_constructors(extra, length):
    columns = {name: values[:length] for name, values in (COLUMNS | extra).items()}
    pd.testing.assert_frame_equal(from_columns(columns), pd.DataFrame(columns))


def test_columns_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="same length"):
        from_columns(COLUMNS | {"short": np.zeros(1)})


def test_editing_one_frame_leaves_the_next_alone():
    def fresh():
        return from_columns({name: values.copy() for name, values in COLUMNS.items()})

    edited = fresh()
    edited.columns.name = "edited"
    with suppress(TypeError, ValueError):  # Some versions of pandas refuse this.
        edited.columns.values[1] = "renamed"
    edited["new"] = 1
    edited.loc[0, ["text", "time"]] = "b", 9.0
    assert edited.loc[0, ["text", "time", "bytes"]].tolist() == ["b", 9.0, 1.0]
    pd.testing.assert_frame_equal(fresh(), pd.DataFrame(COLUMNS))
