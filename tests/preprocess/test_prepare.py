"""``prepare=True`` and ``"auto"``: a raw table gives what its hand-made numbers would."""

import copy
import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import layerwise

from ..helpers import assert_same_weights, classifier, ignore_advice, learned, regression, regressor

pytestmark = ignore_advice
AUTO, QUICK = ["auto", 8, "auto"], {"algo": "adam", "lr": 0.02, "epochs": 2}
DAYS = pd.date_range("2021-01-01", periods=120, freq="3D")


def table():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": random.normal(50, 10, 120).round(3),
            "colour": random.choice(["red", "green", "blue"], 120),
            "is_new": random.random(120) < 0.5,
            "sold": DAYS,
        }
    )
    y = (frame["size"] / 10 + 3 * (frame["colour"] == "red") + frame["is_new"]).to_numpy()
    frame.loc[::7, "size"], frame.loc[3::11, "colour"] = np.nan, None
    frame.loc[5, "colour"] = "mauve"
    return frame, y


FRAME, Y = table()


def trained(x=FRAME, y=Y, make=regressor, **options):
    return make(AUTO, prepare=True).finetune((x, y), **QUICK | options)


def test_it_equals_a_net_on_numbers_made_by_hand():
    size, colour, zeros = FRAME["size"], FRAME["colour"], np.zeros(120)
    shares = colour[colour != "mauve"].value_counts(normalize=True).sort_index()
    columns = [(colour == name) + (colour == "mauve") * share for name, share in shares.items()]
    columns += [zeros, colour.isna(), ~FRAME["is_new"], FRAME["is_new"], zeros]
    seconds = np.array([day.timestamp() for day in DAYS])
    columns += [size.fillna(size.mean()), size.isna(), seconds]
    columns += [(DAYS.day_of_week - 3) % 7 == day for day in range(7)]
    columns += [wave(2 * np.pi * seconds / (365.2425 * 86400)) for wave in (np.sin, np.cos)]
    x, net = np.column_stack(columns).astype(float), trained()
    np.testing.assert_allclose(net.prepared(FRAME), x, rtol=1e-14, atol=1e-12)
    x[:, [8, 10]] = (x[:, [8, 10]] - x[:, [8, 10]].mean(0)) / x[:, [8, 10]].std(0)
    want = regressor([20, 8, 1]).finetune((x, (Y - Y.mean()) / Y.std()), **QUICK)
    assert_same_weights(net, want, 1e-9)


def test_on_clean_numbers_it_is_standardize():
    data = regression()
    want = regressor([6, 8, 3], standardize=True).finetune(data, 0.2, **QUICK)
    assert_same_weights(trained(*data, valid=0.2), want)


def spelled(pattern):
    return lambda frame: frame.assign(sold=frame["sold"].dt.strftime(pattern))


FORMS = {
    "categorical": lambda frame: frame.astype({"colour": "category", "is_new": "category"}),
    "objects": lambda frame: frame.astype(object),
    "nullable": lambda frame: frame.convert_dtypes(),
    "all text": lambda frame: frame.astype(object).map(lambda x: "" if pd.isna(x) else f" {x}"),
    "shouting": lambda frame: frame.assign(is_new=np.where(frame["is_new"], "TRUE", "false")),
    "bytes": lambda frame: frame.assign(colour=frame["colour"].str.encode("utf-8")),
    "odd index": lambda frame: frame.set_axis([7] * len(frame)),
    "time zone": lambda frame: frame.assign(
        sold=frame.sold.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
    "date objects": lambda frame: frame.assign(sold=frame.sold.dt.date),
    "periods": lambda frame: frame.assign(sold=frame.sold.dt.to_period("D")),
    "dates as numbers": lambda frame: spelled("%Y%m%d")(frame).astype({"sold": int}),
    **{
        pattern: spelled(pattern)
        for pattern in (
            *(
                "%Y-%m-%d",
                "%Y/%m/%d",
                "%Y-%m-%dT%H:%M:%SZ",
                "%d.%m.%Y",
                "%d/%m/%Y %H:%M",
                "%d.%m.%y",
            ),
            *("%m/%d/%Y", "%m/%d/%y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y"),
        )
    },
    "dict of columns": lambda frame: frame.to_dict("list"),
    "list of dicts": lambda frame: frame.to_dict("records"),
    "list of rows": lambda frame: frame.to_numpy().tolist(),
    "object array": lambda frame: frame.to_numpy(),
    "records": lambda frame: frame.to_records(index=False),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_table_in_any_form_gives_the_same_model_and_predictions(form):
    want, net = trained(), trained(form(FRAME))
    if net._state.preprocessor.input_names is None:  # Then its columns cannot be sorted by name.
        want = trained(FRAME.set_axis(range(4), axis=1))
        np.testing.assert_allclose(want.predict(form(FRAME)), net.predict(FRAME), rtol=1e-12)
        return
    assert_same_weights(net, want, 1e-12)
    np.testing.assert_allclose(want.predict(form(FRAME)), want.predict(FRAME), rtol=1e-12)
    np.testing.assert_allclose(net.predict(form(FRAME[11:12])), want.predict(FRAME[11:12]))


def test_order_extra_columns_unseen_values_and_new_gaps():
    net = trained()
    np.testing.assert_array_equal(
        net.predict(FRAME.assign(z="?").iloc[:, ::-1]), net.predict(FRAME)
    )
    with pytest.warns(
        layerwise.TrainingWarning, match="'colour' has no value that the model knows"
    ):
        rare, unseen = (net.predict(FRAME.assign(colour=name)) for name in ("mauve", "puce"))
    np.testing.assert_array_equal(rare, unseen)
    gaps = net.prepared(FRAME[:1].assign(sold=None, is_new=np.nan))
    assert gaps[0, 5:8].tolist() == [(~FRAME["is_new"]).mean(), FRAME["is_new"].mean(), 0]
    assert gaps[0, 10:].tolist() == [DAYS.mean().timestamp(), *[0] * 9]


def test_flags_and_codes_are_known_as_numbers():
    net = trained(FRAME.assign(code=["01", "02"] * 60))
    want = net.predict(FRAME.assign(code=["01", "02"] * 60))
    np.testing.assert_array_equal(
        net.predict(FRAME.astype({"is_new": float}).assign(code=[1, 2] * 60)), want
    )


def test_a_word_that_starts_like_a_month_is_no_date():
    x = {"shop": ["Market 1001", "Junior 2019"] * 60}
    assert trained(x).prepared(x)[:2].tolist() == [[0, 1, 0], [1, 0, 0]]


def test_a_column_that_was_empty_stays_empty():
    net = trained(FRAME.assign(late=np.nan))
    np.testing.assert_array_equal(*(net.predict(FRAME.assign(late=x)) for x in (1500, np.nan)))


def test_the_mean_that_fills_a_gap_is_weighted():
    x, weights = np.array([np.nan, 1, 4, 9999]), [1, 2, 1, 0]
    net = regressor(AUTO, prepare=True, weighted=True).finetune((x, np.arange(4), weights), **QUICK)
    assert net.feed_forward(x)["in:out"][0].tolist() == pytest.approx([2, 1])


def test_a_short_year_has_a_fixed_century():
    x = {"day": ["31/12/35", "1 Jan 70"]}
    want = [pd.Timestamp("2035-12-31").timestamp(), 0]
    assert trained(x, [0, 1]).prepared(x)[:, 0].tolist() == want


def test_held_out_rows_teach_the_preparation_nothing():
    x, seen = pd.DataFrame({"a": [np.nan, *range(1, 10)]}), []
    metrics = {"rows": lambda y, _: seen.append(y.round()) or 0}
    net = trained(x, np.arange(10), valid=0.3, metrics=metrics)
    assert net.feed_forward(x)["in:out"][0, 0] == pytest.approx(x.drop(seen[0]).mean().item())


def test_gaps_in_a_file_and_in_sequences(tmp_path):
    x, y = regression()
    x[::5, 2] = np.nan
    with h5py.File(tmp_path / "x.h5", "w") as file:
        assert_same_weights(trained(file.create_dataset("x", data=x), y), trained(x, y))
    assert (
        trained(x[:100].reshape(20, 5, 6), y[:100].reshape(20, 5, 3), make=over_time).layers[0].size
        == 7
    )


def over_time(layers, **arguments):
    return regressor(["auto", (4, "gru"), "auto"], **arguments)


def test_an_autoencoder_reconstructs_the_prepared_rows():
    net = layerwise.Autoencoder(AUTO, prepare=True).finetune(FRAME, **QUICK | {"epochs": 40})
    assert np.mean(net.predict(FRAME)[:, 4].round() == (FRAME["colour"] == "red")) > 0.9


LABELS = {
    "from 1": np.array([1, 2, 10]),
    "signs": np.array([-1, 1]),
    "floats": np.array([0.5, 1.0, 2.0]),
    "flags": np.array([False, True]),
    "huge": np.array([2**60, 2**60 + 1]),
    "text": np.array(["a", "b"]),
}


@pytest.mark.parametrize("classes", LABELS.values(), ids=LABELS)
def test_labels_may_be_any_values(classes, tmp_path):
    places = Y.astype(int) % len(classes)
    want, net = (trained(y=y, make=classifier) for y in (places, pd.Series(classes[places])))
    net.save(tmp_path / "net.pkl")
    net = layerwise.load(tmp_path / "net.pkl")
    np.testing.assert_array_equal(net.predict(FRAME), classes[want.predict(FRAME)], strict=True)
    np.testing.assert_array_equal(net.classes, classes)
    assert net.score(FRAME, classes[places]) == want.score(FRAME, places)
    with pytest.raises(layerwise.DataError, match="classes are"):
        net.score(FRAME, np.full(120, 7).astype(str if classes.dtype.kind == "U" else int))


def test_auto_equals_the_same_widths_given(tmp_path):
    x, y = regression()
    batches = [(x[:2], [0, 0]), (x[2:], y[2:].argmax(1))]
    cases = [(regressor, (x, y)), (classifier, (x, np.eye(3)[y.argmax(1)])), (classifier, batches)]
    for make, data in cases:
        nets = make([("auto",), 9, 8, {"size": "auto"}]), make([6, 9, 8, 3])
        for net in nets:
            net.pretrain(algo="pretrain", epochs=1).finetune(data, **QUICK)
        assert_same_weights(*nets)
    nets[0].save(tmp_path / "net.pkl")
    assert_same_weights(classifier(["auto", 9, 8, "auto"]).load(tmp_path / "net.pkl"), nets[1])


def test_after_unsupervised_pretraining_the_output_is_still_open(tmp_path):
    net = classifier(AUTO, prepare=True).pretrain(FRAME, algo="pretrain", epochs=1)
    net.save(tmp_path / "net.pkl")
    twins = net, layerwise.load(tmp_path / "net.pkl"), copy.deepcopy(net)
    first = net.find("hid1", "w").get_value()
    for twin in twins:
        with pytest.raises(layerwise.ConfigurationError, match="output layer's size is 'auto'"):
            twin.predict(FRAME)
        twin.finetune((FRAME, Y.astype(int) % 3), trainable="out", **QUICK)
        assert_same_weights(twin, net)
    np.testing.assert_array_equal(net.find("hid1", "w").get_value(), first)


NEEDS = [
    lambda net: net.predict(FRAME),
    lambda net: net.evaluate((FRAME, Y)),
    lambda net: net.layers,
    lambda net: net.params,
    lambda net: net.find("hid1", "w"),
    lambda net: net.plan(),
    lambda net: net.save("never.pkl"),
    lambda net: net.to_torch(),
]


@pytest.mark.parametrize("need", NEEDS)
def test_what_needs_a_width_says_so(need):
    net = pickle.loads(pickle.dumps(regressor(AUTO, prepare=True)))
    assert repr(net).count("auto") == 2
    with pytest.raises(layerwise.ConfigurationError, match="size is 'auto'"):
        need(net)


def test_a_run_resumes_with_its_columns_in_another_order(path):
    saving = {"save_progress": path, "resume": True}
    trained(y=Y > 6, make=classifier, epochs=1, **saving)
    net, want = (
        trained(FRAME.iloc[:, ::-1], Y > 6, classifier, **saving),
        trained(y=Y > 6, make=classifier),
    )
    assert_same_weights(net, want)
    assert learned(net) == learned(want)


def with_cell(column, value, frame=FRAME):
    frame = frame.astype({column: object})
    frame.loc[9, column] = value
    return frame


BAD_TABLES = {
    r"'size' is mostly numbers, but holds '\?' in row 9.*missing value": with_cell("size", "?"),
    "'size' is mostly.*a unit": with_cell("size", "about 5"),
    "'size' holds 'inf' in row 9": with_cell("size", np.inf),
    "'sold' holds dates, but also 'soon' in row 9": with_cell("sold", "soon"),
    "'sold' has.*whether the day or month is first": FRAME.assign(sold="03/04/2021"),
    "'12/31/65', whose century": FRAME.assign(sold="12/31/65"),
    "year may be first or last": spelled("%y-%m-%d")(FRAME),
    "day first.*and last": with_cell("sold", "04/23/2021", FRAME.assign(sold="23/04/2021")),
    "'colour' holds more than one value": FRAME.assign(colour=[[1]] * 120),
    "two columns named 'size'": FRAME.rename(columns={"colour": "size"}),
    "no rows": FRAME[:0],
    "no columns": FRAME[[]],
    "131,073 columns": np.broadcast_to(0.0, (120, 2**17 + 1)),
}


@pytest.mark.parametrize("words", BAD_TABLES)
def test_a_bad_table_is_refused_by_its_cause_and_changes_nothing(words):
    net = regressor(AUTO, prepare=True)
    with pytest.raises(layerwise.DataError, match=words):
        net.finetune((BAD_TABLES[words], Y), **QUICK)
    assert_same_weights(net.finetune((FRAME, Y), **QUICK), trained())


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["a"] * 120, "only one class, 'a'"),
        ([3] * 120, "only one class, '3'"),
        ([np.nan, 1, 2] * 40, "NaN in row 0"),
        (["a", None, "b"] * 40, "None in row 1"),
    ],
)
def test_bad_labels(labels, words):
    with pytest.raises(layerwise.DataError, match=words):
        trained(y=labels, make=classifier)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (FRAME.rename(columns={"colour": "color"}), "no column 'colour'.*Rename 'color'"),
        (with_cell("size", "big"), "'size' must hold numbers, but holds 'big' in row 9"),
        (FRAME.assign(sold="03/04/2021"), "whether the day or month is first"),
        (FRAME.to_numpy()[:, :3], r"3 column\(s\), but the model was trained on 4"),
    ],
)
def test_bad_rows_at_prediction(x, words):
    with pytest.raises(layerwise.DataError, match=words):
        trained().predict(x)


@pytest.mark.parametrize("values", [[f"row {n}" for n in range(120)], np.arange(120) + 5])
def test_an_identifier_draws_a_warning(values):
    with pytest.warns(layerwise.TrainingWarning, match="column 'key'.*identifier"):
        trained(FRAME.assign(key=values))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: regressor([4, 1]).finetune((FRAME, Y)), "prepare=True"),
        (lambda: regressor([1, 1]).finetune((FRAME[["size"]], Y)), "prepare=True"),
        (lambda: classifier([1, 2]).finetune((Y, np.sign(Y - 6))), "prepare=True"),
        (lambda: classifier(AUTO).finetune((Y, np.sign(Y - 6))), "prepare=True"),
        (lambda: regressor([4, 1], prepare=True).finetune((FRAME, Y)), "20 inputs.*'auto'"),
        (lambda: regressor([4, 3]).finetune(regression()), "'auto'"),
        (lambda: classifier([1, 2]).finetune((Y, np.ones((120, 2)))), "loss='bce'"),
        (lambda: regressor([4, "auto", 1]), "only the first and the last"),
        (lambda: regressor(["auto", nn.Linear(5, 1)]), "cannot go with 'auto'"),
        (lambda: regressor(AUTO, prepare=True).finetune([regression()] * 3), "not from batches"),
    ],
)
def test_an_error_names_what_would_mend_it(call, words):
    with pytest.raises(layerwise.Error, match=words):
        call()


def test_an_export_says_what_it_leaves_out():
    net = trained()
    with pytest.warns(layerwise.TrainingWarning, match=r"'colour'.*20 numbers.*net\.prepared"):
        module = net.to_torch()
    np.testing.assert_allclose(
        module(torch.tensor(net.prepared(FRAME))).detach(), net.predict(FRAME)
    )
