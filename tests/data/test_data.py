import h5py
import numpy as np
import pytest
import torch

from layerwise import DataError, TrainingWarning

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
)

X, Y = regression()
QUICK = {"epochs": 2, "learning_rate": 0.01}


@pytest.fixture
def h5(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield file


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def memmap(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


FORMS = {
    "float64": lambda a, h5, folder: a.astype(np.float64),
    "float16": lambda a, h5, folder: a.astype(np.float16),
    "big-endian": lambda a, h5, folder: a.astype(">f4"),
    "fortran": lambda a, h5, folder: np.asfortranarray(a),
    "negative strides": lambda a, h5, folder: a[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": lambda a, h5, folder: read_only(a),
    "masked": lambda a, h5, folder: np.ma.masked_invalid(a),
    "lists": lambda a, h5, folder: a.tolist(),
    "tensor": lambda a, h5, folder: torch.tensor(a, requires_grad=True),
    "memmap": lambda a, h5, folder: memmap(a, folder),
    "hdf5": lambda a, h5, folder: h5.create_dataset(None, data=a),
    "hdf5 gzip": lambda a, h5, folder: h5.create_dataset(
        None, data=a.astype(">f8"), compression="gzip"
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("standardize", [False, True])
def test_every_form_of_the_same_values_gives_the_same_bits(form, standardize, h5, tmp_path):
    x, y = (FORMS[form](part, h5, tmp_path) for part in (X, Y))
    net, clean = (regressor(dtype="float32", standardize=standardize) for _ in range(2))
    assert_same_weights(net.finetune([x, y], **QUICK), clean.finetune((X, Y), **QUICK))
    np.testing.assert_array_equal(net.predict(x), clean.predict(X))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, torch.bfloat16])
def test_integers_and_booleans_are_cast(dtype):
    x = torch.tensor(X > 0).to(dtype) if isinstance(dtype, torch.dtype) else (X > 0).astype(dtype)
    expected = regressor().finetune((1.0 * (X > 0), Y), **QUICK)
    assert_same_weights(regressor().finetune((x, Y), **QUICK), expected)


def test_a_vector_of_targets_is_one_column():
    flat, column = (regressor([6, 9, 1]).finetune((X, y), **QUICK) for y in (Y[:, 0], Y[:, :1]))
    assert_same_weights(flat, column)
    assert flat.score(X, Y[:, 0]) == flat.score(X, Y[:, :1])
    assert flat.predict(X).shape == (103, 1)


@pytest.mark.parametrize(
    "form",
    [lambda a: a * 1.0, lambda a: a[:, None], lambda a: np.eye(3)[a], lambda a: a.astype("u1")],
)
def test_labels_may_be_floats_a_column_or_one_hot(form):
    x, labels = classification()
    expected = classifier().finetune((x, labels), **QUICK)
    assert_same_weights(classifier().finetune((x, form(labels)), **QUICK), expected)


@pytest.mark.parametrize("label", [-1, 3, 1.5])
def test_an_impossible_label_is_named(label):
    x, labels = classification()
    with pytest.raises(DataError, match=f"hold {label}.* in row 40"):
        classifier().finetune((x, np.where(np.arange(103) == 40, label, labels)))


def test_a_row_that_is_not_one_hot_is_named():
    with pytest.raises(DataError, match=r"row 1.*one-hot"):
        classifier().finetune((X[:2], [[0, 1, 0], [1, 1, 0]]))


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("per_output", [False, True])
def test_weight_two_is_a_repeated_row_and_weight_zero_a_missing_one(standardize, per_output):
    counts = np.arange(103) % 3
    y = np.where(counts[:, None] == 0, np.nan, Y)
    w = np.tile(counts[:, None], 3) if per_output else counts
    repeated = X.repeat(counts, axis=0), Y.repeat(counts, axis=0)
    options = QUICK | {"algo": "sgd", "batch_size": 0}
    weighted = regressor(weighted=True, standardize=standardize).finetune((X, y, w), **options)
    assert_same_weights(
        weighted, regressor(standardize=standardize).finetune(repeated, **options), 1e-12
    )
    assert weighted.score(X, y, w) == pytest.approx(weighted.score(*repeated))


@ignore_advice
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("part", ["inputs", "targets", "weights"])
def test_a_value_that_is_not_finite_is_located(part, value):
    data = {"inputs": X.astype(float), "targets": Y.astype(float), "weights": np.ones((103, 3))}
    data[part][41, 2] = value
    with pytest.raises(DataError, match=f"training {part} hold .* in row 41, column 2"):
        regressor(weighted=True, dtype="float32").finetune(
            list(data.values()), (X, Y, np.ones(103))
        )


def test_a_masked_value_is_missing():
    with pytest.raises(DataError, match="NaN in row 0, column 1"):
        regressor([2, 1]).predict(np.ma.array([[1, 2]], mask=[[0, 1]]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:, :5], Y), r"\(103, 5\).*\(rows, 6\)"),
        ((X, Y[:, :2]), r"\(103, 2\).*\(rows, 3\)"),
        ((X, Y[:, 0]), r"\(103,\).*\(rows, 3\)"),
        ((X, Y[:100]), r"\(103, 6\).*\(100, 3\)"),
        ((X[:0], Y[:0]), r"\(0, 6\).*\(0, 3\)"),
        ((X.T, Y), r"\(6, 103\).*\(rows, 6\).*Transpose"),
        ((X, Y, np.ones(103)), "weighted=True"),
        (X, r"must be \(x, y\)"),
        ((X, None), "NoneType"),
        ((X, np.float32(1)), "single value"),
        ((X.astype(str), Y), "real numbers"),
        ((X + 1j, Y), "real numbers"),
        (([[1, 2], [3]], Y), "unequal lengths"),
    ],
)
@pytest.mark.parametrize("role", ["train", "valid"])
def test_data_that_does_not_fit_is_refused_at_the_call(data, message, role):
    with pytest.raises(DataError, match=message):
        regressor().itertrain(**{"train": (X, Y), role: data})


def test_negative_or_missing_weights_are_refused():
    with pytest.raises(DataError, match="cannot be negative"):
        regressor(weighted=True).finetune((X, Y, -np.ones(103)))
    with pytest.raises(DataError, match=r"\(x, y, weights\)"):
        regressor(weighted=True).finetune((X, Y))


def test_a_group_and_a_closed_file_are_named(h5):
    h5["x"] = X
    dataset = h5["x"]
    with pytest.raises(DataError, match=r"group.*\['x'\]"):
        regressor().predict(h5)
    h5.close()
    with pytest.raises(DataError, match="closed HDF5 file"):
        regressor().predict(dataset)


def test_standardize_makes_units_irrelevant():
    x, y = X.astype(float), Y.astype(float)
    x[:, 0] = 0.1  # A constant column.
    shifted_x, shifted_y = x * [1, 1e-6, 1e6, 1, 1, 1] + [0, 0, 0, 1e6, 0, 0], y * 1000 - 77
    unit = regressor(standardize=True).finetune((x, y), **QUICK)
    shifted = regressor(standardize=True).finetune((shifted_x, shifted_y), **QUICK)
    np.testing.assert_allclose(shifted.predict(shifted_x), unit.predict(x) * 1000 - 77, atol=1e-3)
    assert shifted.history[-1]["valid"] == pytest.approx(unit.history[-1]["valid"])


@ignore_advice
def test_standardize_learns_once_from_all_rows():
    x, y = regression(3000, inputs=200)
    y = np.sort(y, axis=0)
    net = regressor([200, 3], standardize=True)
    for data in (x, y), (x + 5, y * 3):
        net.finetune(data, epochs=1, learning_rate=0, batch_size=0)
    np.testing.assert_allclose(net.predict(x[:1])[0], y.mean(axis=0, dtype=float), atol=1e-12)
    assert net.evaluate((x, y))["loss"] == pytest.approx(1)


def test_standardize_leaves_the_targets_of_a_bounded_output_alone():
    net = regressor([6, (3, "logistic")], standardize=True).finetune((X, Y > 0), **QUICK)
    assert net.evaluate((X, Y > 0))["loss"] == pytest.approx(
        ((net.predict(X) - (Y > 0)) ** 2).mean()
    )


@ignore_advice
@pytest.mark.parametrize("scale", [255, 1e-6])
def test_badly_scaled_inputs_draw_a_warning(scale):
    with pytest.warns(TrainingWarning, match="standardize=True"):
        regressor().finetune((X * scale, Y), epochs=1)


def test_predict_writes_into_an_hdf5_dataset(h5):
    net, x = randomized(regressor()), regression(700)[0]
    out = h5.create_dataset("out", (700, 3), "f8")
    assert net.predict(x, out=out) is out
    np.testing.assert_array_equal(out[:], net.predict(x))
    for wrong, message in (np.empty((3, 3)), "shape"), (np.empty((700, 3), int), "dtype"):
        with pytest.raises(DataError, match=message):
            net.predict(x, out=wrong)


def test_a_first_call_that_fails_on_its_data_leaves_no_scaling_behind():
    net = regressor(standardize=True)
    with pytest.raises(DataError):
        net.finetune((X * 1000, Y), (X * np.nan, Y))
    expected = regressor(standardize=True).finetune((X, Y), **QUICK)
    assert_same_weights(net.finetune((X, Y), **QUICK), expected)


def test_the_batches_before_a_bad_row_are_trained_on_although_read_with_it():
    (x, y), net = regression(), regressor()
    options = {"batch_size": 10, "shuffle": False, "epochs": 1, "keep_best": False, "lr": 1e-3}
    with pytest.raises(DataError, match="row 35"):
        net.finetune((np.where(np.arange(103)[:, None] == 35, np.nan, x), y), (x, y), **options)
    assert_same_weights(net, regressor().finetune((x[:30], y[:30]), **options))
