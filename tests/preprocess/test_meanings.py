"""What a column means is decided once, in training, and each cell is then read by itself."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest
import torch

import layerwise
from layerwise import DataError, TrainingWarning
from layerwise.data.sources import tables
from layerwise.preprocess import column_types, table
from layerwise.preprocess.table import Table
from layerwise.preprocess.targets import read_targets

from ..helpers import assert_same_weights, classifier, ignore_advice, regressor

pytestmark = ignore_advice
ROWS = 60
NOISE = np.random.default_rng(0).normal(size=ROWS).round(2)


def trained(x, y=None, layers=("auto", 4, "auto"), make=regressor, **options):
    y = np.resize(NOISE, len(x if isinstance(x, Table) else pd.DataFrame(x))) if y is None else y
    return make(list(layers), prepare=True).finetune((x, y), **{"epochs": 1, "lr": 0.01} | options)


def inputs(net, x):
    """The network's inputs before scaling."""
    return net.feed_forward(x)["in:out"]


@pytest.fixture(params=[object, "string[pyarrow]"])
def text(request):
    """Arrow's text takes another path than Python's."""
    return lambda cells, **more: Table([pd.Series(cells, dtype=request.param)], ("a",), **more)


WHOLE = [*range(980, 990), *range(1500, 13500, 1000)]
SPELLED = {
    "decimal commas": (["3164,36", "0,5", "-12", "1,250"], [3164.36, 0.5, -12, 1.25]),
    "thousands": (
        ["5,165.91", "1,200", "1,234,567", "12,34,567"],
        [5165.91, 1200, 1234567, 1234567],
    ),
    "both, German": (["5.165,91", "2.500", "7"], [5165.91, 2500, 7]),
    "spaces": (["1\u202f200", "1 200,5", "1'200", "\u22123"], [1200, 1200.5, 1200, -3]),
    "money": (["$1,200.50", "-$3", "($4.00)", "$-5", "6"], [1200.5, -3, -4, -5, 6]),
    "minus last": (["430.5-", "7-", "2"], [-430.5, -7, 2]),
    "full width": (["\uff11\uff15\uff0e\uff16", "\uff0d\uff12"], [15.6, -2]),
    "percent": (["12.5%", "3 %"], [12.5, 3]),
    "a unit": ([f"{n} kg" for n in WHOLE], WHOLE),
    "only thousands fit": ([f"{n:,}".replace(",", ".") for n in WHOLE], WHOLE),
    "three decimals": (["2.500", "1.250", "13.125"], [2.5, 1.25, 13.125]),
    "exponents": (["1e-3", "2.5E2", ".5", "5."], [1e-3, 250, 0.5, 5]),
    "gaps": (["1.5", "nan", "NULL", "None", "n/A", ""], [1.5, *[np.nan] * 5]),
}


@pytest.mark.parametrize(("cells", "values"), SPELLED.values(), ids=SPELLED)
def test_numbers_as_people_write_them(text, cells, values):
    net = trained(text(cells))
    np.testing.assert_array_equal(net.prepared(text(cells))[:, 0], values)
    for cell, value in zip(cells, values, strict=True):
        np.testing.assert_array_equal(net.prepared(text([cell]))[0], value)


@pytest.mark.parametrize(
    ("first", "later", "words"),
    [
        (["2.500", "1.250"], None, "may be 2.5 or 2500"),
        (["1.5", "2,5"], None, "holds '2,5' in row 1"),
        ([f"{n} {'kg' if n % 2 else 'g'}" for n in range(30)], None, "its unit"),
        (["1.5", "2.5"], ["1,234"], "may be 1234 or 1.234"),
        (["1,200.5", "3"], ["1,234", "3,5"], "may be 1234 or 1.234"),
        (["0.5", "0.1"], ["12%"], "its unit, since the other numbers have none"),
    ],
)
def test_a_number_in_doubt_is_refused(text, first, later, words):
    with pytest.raises(DataError, match=f"the column 'a' .*{words}"):
        trained(text(first, separator=";")).predict(text(later, separator=";"))


def test_a_percentage_is_the_same_as_the_share_that_a_spreadsheet_stores(text):
    net = trained(text(["50%", "61%", "7%"]))
    for x in text(["0.6", "7%"]), text(["0.6", "0.07"]), {"a": [0.6, 0.07]}:
        assert net.prepared(x).tolist() == [[60], [7]]
    with pytest.raises(DataError, match="60 has no % sign"):
        net.predict({"a": [60]})


def test_months_are_dates():
    months = pd.date_range("2010-01", periods=ROWS, freq="MS")
    assert_same_weights(trained({"a": months.strftime("%m/%Y")}), trained({"a": months}))


def test_data_that_is_probably_not_what_was_meant_is_named():
    x = pd.DataFrame({"a": NOISE, "b": ["yes", "no"] * 30})
    net = trained(x)
    for other in x.assign(b=NOISE > 0), x.assign(a=np.nan):
        with pytest.warns(TrainingWarning, match="no value that the model knows"):
            net.predict(other)
    with pytest.warns(TrainingWarning, match="-999 in 3% of its rows"):
        trained(x.assign(a=[-999, -999, *NOISE[2:]]))
    with pytest.warns(TrainingWarning, match="different orders"):
        net.score(x.sort_values("a"), x["a"])


def test_codes_are_not_numbers():
    for codes in ["12A", "12B"], ["1st", "2nd"], ["007", "12"], [2**60, 2**60 + 1], ["1_2", "3_4"]:
        x = {"a": codes * 10}
        assert sorted(trained(x).prepared(x)[:2].tolist()) == [[0, 1, 0], [1, 0, 0]]


def test_marks_for_a_gap_are_saved_and_hold_in_every_spelling(text):
    net = trained(text(["1", "3", "-999", "Unknown"], gap_marks=("-999", "unknown")))
    net.save(file := io.BytesIO())
    net = layerwise.load(io.BytesIO(file.getvalue()))
    for x in text(["-999.0", "UNKNOWN"]), {"a": [-999, -999.0]}, np.full((2, 1), -999):
        np.testing.assert_allclose(inputs(net, x), [[2, 1]] * 2)
    exported = net.to_torch()(torch.tensor([[-999.0], [np.nan]])).detach()
    np.testing.assert_allclose(exported, net.predict([[np.nan]] * 2))


def test_none_is_the_same_gap_that_pandas_makes_of_it():
    net = trained({"a": ["None", "Mild", "Severe"] * 20})
    assert inputs(net, {"a": ["None", np.nan]}).tolist() == [[0, 0, 0, 1]] * 2


def test_a_column_that_was_empty_is_not_read():
    net = trained({"a": NOISE, "remark": [np.nan] * ROWS})
    for x in {"a": NOISE, "remark": ["call back"] * ROWS}, {"a": NOISE}:
        np.testing.assert_array_equal(net.predict(x), net.predict(np.c_[NOISE, NOISE]))


def moment(text):
    return pd.Timestamp(text).timestamp()


def test_the_order_of_day_and_month_is_final(text):
    net = trained(text(["13/01/2024", "02/03/2024"]))
    assert inputs(net, text(["01/12/2024"]))[0, 0] == pytest.approx(moment("2024-12-01"), abs=1)
    with pytest.raises(DataError, match="'05/13/2024', but its dates have had the day first"):
        net.predict(text(["01/12/2024", "05/13/2024"]))


@pytest.mark.parametrize(
    "written",
    [
        "2021-01-05 12:00:00 GMT+0200",
        "2021-01-05 12:00 UTC+2",
        "Tue Jan 05 2021 12:00:00 GMT+0200 (Eastern European Time)",
        "2021-01-05T05:00:00-05:00",
        "2021-01-05 10:00:00 UTC",
        "Jan 5, 2021 10:00 AM",
    ],
)
def test_a_time_with_a_zone_is_that_moment(text, written):
    net = trained(text(["2021-01-01", "2021-02-01"]))
    assert net.prepared(text([written]))[0, 0] == moment("2021-01-05 10:00")
    with pytest.raises(DataError, match="time zone 'CST'"):
        net.predict(text(["2021-01-05 12:00:00 CST"]))


@pytest.mark.parametrize("mark", ["9999-12-31", "0001-01-01", "0000-00-00", "1900-01-01"])
def test_a_mark_for_no_date_is_a_gap(text, mark):
    days = ["2021-01-01", "2021-01-03"]
    assert_same_weights(trained(text([*days, mark])), trained(text([*days, ""])))
    typed = {"a": np.array([*days, "9999-12-31"], "M8[us]")}
    assert_same_weights(trained(typed), trained(text([*days, ""])))


def test_a_date_gives_its_weekday_season_and_hour():
    times = pd.date_range("2022-01-01", periods=700, freq="13h")
    found = trained({"a": times}).prepared({"a": times})
    hours, years = times.hour / 24 * 2 * np.pi, (times.day_of_year - 1) / 365 * 2 * np.pi
    np.testing.assert_allclose(found[:, 1:3], np.c_[np.sin(hours), np.cos(hours)], atol=1e-9)
    np.testing.assert_array_equal(found[:, 3:10], np.eye(7)[(times.day_of_week - 3) % 7])
    np.testing.assert_allclose(found[:, 10:], np.c_[np.sin(years), np.cos(years)], atol=0.03)
    assert trained({"a": times}, layers=(1, 4, 1)).layers[0].size == 1


def test_a_time_of_day_is_a_quantity():
    net = trained({"a": ["08:15", "23:00"]})
    later = ["01:01", "1:01 PM", "12:30 am", datetime.time(2, 0, 30), "1 days 02:00:00"]
    assert net.prepared({"a": later})[:, 0].tolist() == [3660, 46860, 1800, 7230, 93600]


def test_letter_case_is_matched_where_only_one_value_fits():
    clean, mixed = (
        ["male", "female"] * 30,
        ["male", "female"] * 27 + ["Male", "FEMALE ", "male.", "Female", "\uff4dale", "female\0"],
    )
    assert_same_weights(net := trained({"a": clean}), trained({"a": mixed}))
    assert inputs(net, {" A": ["MALE"]}).tolist() == [[0, 1, 0]]
    genes = trained({"a": ["AA", "Aa"] * 30})
    assert inputs(genes, {"a": ["AA", "Aa", "aa"]}).tolist() == [
        [1, 0, 0],
        [0, 1, 0],
        [0.5, 0.5, 0],
    ]
    with pytest.raises(DataError, match="no column 'a'"):
        net.predict({"A": ["male"], " a": ["male"]})


def test_labels_in_mixed_case_are_one_class_unless_each_has_a_unit():
    y = ["Yes", "Yes", "yes", "No"] * 15
    net = trained({"a": NOISE}, y, make=classifier)
    assert net.classes.tolist() == ["No", "Yes"]
    assert net.score({"a": NOISE}, y) == net.score({"a": NOISE}, [x.upper() for x in y])
    assert len(trained({"a": NOISE}, y, (1, 3), classifier).classes) == 3


def test_a_number_names_the_class_that_is_spelled_so():
    y = np.array([1, 2, 10])[np.arange(ROWS) % 3]
    net = trained({"a": NOISE}, y.astype(str), make=classifier)
    assert net.evaluate(({"a": NOISE}, y)) == net.evaluate(({"a": NOISE}, y.astype(str)))


@pytest.mark.parametrize(
    ("cells", "is_classifier", "labels"),
    [
        (["4.1", "4.10", "4.20"], True, ["4.1", "4.10", "4.20"]),
        (["4.1", "4.10"], False, [4.1, 4.1]),
        (["1.0", "2.0"], True, [1, 2]),
        (
            ["1500000000000000321", "1500000000000000322"],
            False,
            [1500000000000000321 + n for n in (0, 1)],
        ),
        (["9" * 25, "9" * 24 + "8"] * 2, False, ["9" * 25, "9" * 24 + "8"] * 2),
        (["None", "Mild"], False, ["None", "Mild"]),
        (["1.234,5", "2"], False, [1234.5, 2]),
    ],
)
def test_targets_from_a_file_stay_exact(text, cells, is_classifier, labels):
    assert read_targets(text(cells), 0, None, is_classifier).tolist() == labels


def test_an_unseen_category_gets_the_mixture_unless_rare_ones_were_trained():
    assert (
        inputs(trained({"a": [*"xxxy"] * 15}), {"a": ["z", None]}).tolist() == [[0.75, 0.25, 0]] * 2
    )
    assert inputs(trained({"a": [*"xy" * 27, *"abcdef"]}), {"a": ["z"]}).tolist() == [[0, 0, 1]]


def test_many_categories_are_told_apart_up_to_a_limit_that_is_named(monkeypatch):
    x = {"shop": [f"s{n % 600}" for n in range(1800)]}
    assert len(np.unique(trained(x).prepared(x), axis=0)) == 600
    monkeypatch.setattr(column_types, "MAX_CATEGORIES", 150)
    with pytest.warns(TrainingWarning, match="'shop' has 600 categories.*75% of the rows"):
        trained(x)


def test_new_categories_in_later_training_are_named():
    net = trained({"a": ["red", "blue"] * 30})
    with pytest.warns(TrainingWarning, match="'a' has categories .* such as 'pink'"):
        net.finetune(({"a": ["pink", "blue"] * 30}, NOISE), epochs=1)


@pytest.mark.parametrize(
    "column",
    [
        {"n": range(ROWS)},
        {"n": [str(n) for n in range(ROWS, 0, -1)]},
        {"order_id": np.arange(ROWS) * 7.0},
        {"email": [f"patient{n % 40}@example.org" for n in range(ROWS)]},
    ],
)
def test_an_identifier_is_left_out(column):
    with pytest.warns(TrainingWarning, match=f"{next(iter(column))}.*identifier.*left out"):
        net, counted = (trained(column | {"a": NOISE}, layers=(n, 4, 1)) for n in ("auto", 2))
    assert_same_weights(net, trained({"a": NOISE}))
    for each in net, counted:
        np.testing.assert_array_equal(
            each.predict({"a": NOISE}), each.predict(column | {"a": NOISE})
        )
        each.save(file := io.BytesIO())
        assert b"patient" not in file.getvalue()


def test_a_count_of_time_and_an_only_column_are_kept():
    assert trained({"year": range(1950, 1950 + ROWS), "a": NOISE}).layers[0].size == 2
    assert trained({"n": range(ROWS)}).layers[0].size == 1


AREAS = np.random.default_rng(1).integers(100, 3000, ROWS).tolist()
KINDS = ["a", "b"] * 30


@pytest.mark.parametrize(
    ("kinds", "areas"),
    [
        (["Total"], [sum(AREAS)]),
        ([None], [sum(AREAS)]),
        (["Average:"], [np.mean(AREAS)]),
        (["a total", "b total", "Grand Total"], [sum(AREAS[::2]), sum(AREAS[1::2]), sum(AREAS)]),
    ],
)
def test_a_row_of_totals_is_refused_by_its_place(kinds, areas):
    with pytest.raises(DataError, match="row 60 is a total"):
        trained({"kind": KINDS + kinds, "area": AREAS + areas})
    trained({"kind": KINDS + kinds, "area": AREAS + [7] * len(areas)})  # A firm may have that name.


def test_a_total_beside_a_mean_or_of_the_targets_alone_is_refused():
    sums = [sum(AREAS), np.mean(AREAS)]
    for kinds, areas in (["Total", "Average"], sums), (["Total"], [np.nan]):
        with pytest.raises(DataError, match="row 60 is a total"):
            trained({"kind": KINDS + kinds, "area": AREAS + areas})


def test_columns_go_by_name_in_training_and_by_place_in_an_array():
    frame = pd.DataFrame({"b10": NOISE, "b2": NOISE**2, "a": np.where(NOISE > 1, np.nan, -NOISE)})
    net, other = trained(frame), trained(frame.iloc[:, ::-1])
    assert_same_weights(net, other)
    np.testing.assert_array_equal(net.predict(frame.to_numpy()), other.predict(frame))
    numbered = trained(frame.set_axis([0, 1, 2], axis=1))
    swapped = {2: frame["a"], 1: frame["b2"], 0: frame["b10"]}
    np.testing.assert_array_equal(numbered.predict(swapped), numbered.predict(frame.to_numpy()))


def test_an_export_of_numbers_takes_what_predict_takes(tmp_path):
    import onnxruntime

    frame = pd.DataFrame({"z": np.where(NOISE > 1, np.nan, NOISE), "b": NOISE**2})
    net = layerwise.Regressor(["auto", 4, 1], prepare=True, device="cpu")
    net.finetune((frame, NOISE), epochs=2, lr=0.01).export(tmp_path / "net.onnx")
    frame.loc[0, "b"] = np.nan
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    np.testing.assert_allclose(
        session.run(None, {"x": net.prepared(frame)})[0], net.predict(frame), atol=1e-5
    )
    found = net.to_torch()(torch.tensor(frame.to_numpy())).detach()
    np.testing.assert_allclose(found, net.predict(frame), atol=1e-5)


def test_an_export_refuses_dates_that_look_like_its_numbers():
    net = trained(x := {"day": [20200101, 20200301]})
    with pytest.raises(layerwise.ConfigurationError, match=r"'day'.*prepared=True"):
        net.to_torch()
    found = net.to_torch(prepared=True)(torch.tensor(net.prepared(x))).detach()
    np.testing.assert_allclose(found, net.predict(x))


def test_a_table_that_is_encoded_by_pieces_into_a_file_gives_the_same_model(monkeypatch):
    frame = pd.DataFrame({"a": NOISE.astype(str), "kind": KINDS, "b": NOISE})
    whole = trained(frame)
    monkeypatch.setattr(tables.BufferConfig, "of", lambda *_: tables.BufferConfig(None, 1))
    monkeypatch.setattr(tables, "SLICE_ROWS", 7)
    monkeypatch.setattr(table, "_SLICE_ROWS", 11)
    assert_same_weights(trained(frame), whole)
    frame.loc[50, "a"] = "?"
    with pytest.raises(DataError, match=r"'\?' in row 50"):
        whole.predict(frame)
