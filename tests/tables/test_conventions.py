"""At predict, a cell is parsed as the model learned, or an error names the cell and the option."""

import numpy as np
import pandas as pd
import pytest

from evofit import EvofitError
from evofit.tables.encoder import TableEncoder
from evofit.tables.file_scan import UnparsedCellCounter, resolve_parse_options
from evofit.tables.frames import ParseOptions

POINTS, COMMAS = ["1.5", "9000.25"], ["1,5", "9000,25"]
MONTH_FIRST, ISO = ["01/31/2024", "01/01/2024"], ["2024-01-31", "2024-01-01"]


def encode_cells(training, cells, **options):
    encoder = TableEncoder.fit(pd.DataFrame({"x": training}))
    frame = pd.DataFrame({"x": cells})
    return encoder.transform(frame, options=ParseOptions(**options)).values[:, 0].tolist()


def scan_chunks(training, *chunks, **options):
    encoder = TableEncoder.fit(pd.DataFrame(training))
    frames = [pd.DataFrame(chunk) for chunk in chunks]
    resolved = resolve_parse_options(lambda: frames, encoder.columns, ParseOptions(**options))
    return np.vstack([encoder.transform(f, options=resolved).values for f in frames])


@pytest.mark.parametrize(
    ("training", "ambiguous", "other", "option"),
    [
        (POINTS, "6.096", "2,5", "--decimal"),
        (COMMAS, "6,096", "2.5", "--decimal"),
        ([1.5, 9000.25], "6.096", "2,5", "--decimal"),
        (MONTH_FIRST, "01/02/2024", "30/10/2024", "--dates"),
        (ISO, "01/02/2024", "30/10/2024", "--dates"),
        (ISO, "01.02.2024", "10.30.2024", "--dates"),
    ],
)
def test_one_contradicting_cell_raises(training, ambiguous, other, option):
    with pytest.raises(EvofitError, match=f"'x' .*'{other}'.*{option}"):
        encode_cells(training, [ambiguous, other])
    with pytest.raises(EvofitError, match=f"'x' .*'{other}'.*{option}"):
        scan_chunks({"x": training}, {"x": [ambiguous] * 50}, {"x": [other]})


def test_contradiction_in_one_column_raises_for_another():
    with pytest.raises(EvofitError, match=r"'a' has '2,5'.*'1\.250'"):
        scan_chunks({"a": POINTS, "b": POINTS}, {"a": ["2,5"], "b": ["1.250"]})


def test_option_decides_only_the_ambiguous_cells():
    cells = ["6.096", "2,5", "2.5"]
    assert encode_cells(POINTS, cells, decimal_separator=".") == [6.096, 2.5, 2.5]
    assert encode_cells(POINTS, cells, decimal_separator=",") == [6096, 2.5, 2.5]
    assert encode_cells(MONTH_FIRST, ["01/02/2024", "01/13/2024"], day_first=True) == [31, 12]


def test_unambiguous_cells_need_no_option():
    assert encode_cells(POINTS, ["2,5", "1.234,5"]) == [2.5, 1234.5]
    assert encode_cells(MONTH_FIRST, ["13/01/2024", "02/02/2024"]) == [12, 32]


def test_consistent_file_decides_what_the_model_never_learned():
    days = {"x": ["13/01/2024", "14/01/2024"]}
    assert scan_chunks({"x": ISO}, {"x": ["02/01/2024"]}, days)[:, 0].tolist() == [1, 12, 13]
    numbers = scan_chunks({"x": [1.5, 9000]}, {"x": ["1.250"]}, {"x": ["2,5", "3,5"]})
    assert numbers[:, 0].tolist() == [1250, 2.5, 3.5]


def test_typed_numbers_ignore_the_learned_separator():
    assert encode_cells(COMMAS, pd.Series([1.125, "1.125", "2,5"])) == [1.125, 1125, 2.5]
    assert encode_cells(COMMAS, ["1.125", "2,5"], literal_columns={"x"}) == [1.125, 2.5]


def test_grouping_that_leaves_the_training_range_raises():
    assert encode_cells(POINTS, ["1,250"]) == [1250]
    with pytest.raises(EvofitError, match=r"'1,250', which is 1250 .* only 9\.5.*--decimal"):
        encode_cells(["1.5", "9.5"], ["1,250"])


@pytest.mark.parametrize(
    ("cells", "option"),
    [
        ([*(f"6.{i:03}" for i in range(99)), "2,5"], "--decimal"),
        ([*(f"{i % 12 + 1}/1/{1990 + i}" for i in range(40)), "30/10/2024"], "--dates"),
    ],
)
def test_one_cell_does_not_decide_a_column_at_fit(cells, option):
    with pytest.raises(EvofitError, match=f"'{cells[-1]}'.*{option}"):
        encode_cells(cells, cells)


@pytest.mark.parametrize("training", [POINTS, COMMAS, MONTH_FIRST, ["31.01.2024", "01.01.2024"]])
def test_value_is_independent_of_the_other_rows(training):
    rng, pool = np.random.default_rng(0), ["6.096", "6,096", "2,5", "2.5", "1.234,5", "7", ""]
    if "2024" in training[0]:
        pool = ["01/02/2024", "30/10/2024", "10/30/2024", "01.02.2024", "10.30.2024", ISO[0]]
    column = TableEncoder.fit(pd.DataFrame({"x": training})).columns[0]
    alone = {cell: column.parse(pd.Series([cell]), ParseOptions())[0] for cell in pool}
    accepted_count = 0
    for _ in range(20):
        cells = rng.choice(pool, 3).tolist()
        try:
            actual = column.parse(pd.Series(cells), ParseOptions())
        except EvofitError:
            continue
        np.testing.assert_array_equal(actual, [alone[cell] for cell in cells])
        accepted_count += 1
    assert accepted_count > 5


def test_unparsed_cells_are_counted_across_chunks():
    encoder = TableEncoder.fit(pd.DataFrame({"x": [*map(str, range(5, 99)), "withheld"]}))
    counter = UnparsedCellCounter(encoder.columns)
    for cells in (["1", "lost", "NA"], ["lost", None]):
        counter.add_chunk(pd.DataFrame({"x": cells}), ParseOptions())
    assert counter.format_notes() == [
        "Column 'x': 2 cells, such as 'lost', are not numbers and count as missing."
    ]
