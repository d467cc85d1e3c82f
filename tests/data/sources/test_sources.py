"""Tables, sparse matrices, torch's datasets and loaders, text labels, subsets and held-out rows."""

import contextlib
import io
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import layerwise
from layerwise import ConfigurationError, DataError
from layerwise.data.sources.selections import hold_out

from ...helpers import (
    Watched,
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    learned,
    regression,
    regressor,
)

pytestmark = ignore_advice

X, Y = regression()
LABELS = classification()[1]
WORDS = np.array(["été", "b, c", "Zebra"])[LABELS]
COLUMNS = ["a", "b", 3, "d e", "f", "g"]
QUICK = {"epochs": 2, "learning_rate": 0.01}


class Items(Dataset):
    def __init__(self, *parts):
        self.parts, self.fetched = parts, []

    def __len__(self):
        return len(self.parts[0])

    def __getitem__(self, index):
        self.fetched.append(index)
        return tuple(part[index] for part in self.parts)


class Unsized(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def reloaded(net):
    net.save(file := io.BytesIO())
    return layerwise.load(io.BytesIO(file.getvalue()))


FORMS = {
    "frames": lambda: (pd.DataFrame(X, columns=COLUMNS), pd.DataFrame(Y)),
    "any index": lambda: (pd.DataFrame(X, index=[7] * 103), pd.DataFrame(Y, index=-np.arange(103))),
    "nullable": lambda: (pd.DataFrame(X).astype("Float32"), pd.DataFrame(Y).astype(object)),
    "tensors in a list": lambda: (list(torch.tensor(X, requires_grad=True)), Y),
    "objects": lambda: (X.astype(object), Y),
    "csr": lambda: (sparse.csr_matrix(X), sparse.csr_array(Y)),
    "coo": lambda: (sparse.coo_array(X), sparse.csc_matrix(Y)),
    "dataset": lambda: Items(torch.tensor(X), Y.tolist()),
    "tensor dataset": lambda: TensorDataset(torch.tensor(X), torch.tensor(Y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form):
    data = FORMS[form]()
    net, clean = (regressor(standardize=True).finetune(d, 0.2, **QUICK) for d in (data, (X, Y)))
    assert_same_weights(net, clean)
    x = data[0] if isinstance(data, tuple) else data
    np.testing.assert_array_equal(net.predict(x), clean.predict(X))
    assert net.evaluate(data) == clean.evaluate((X, Y))


def test_columns_of_mixed_types_and_series_are_numbers():
    x = np.c_[X[:, :3], LABELS, X[:, 0] > 0, LABELS]
    frame = pd.DataFrame(x).astype({3: "Int8", 4: "boolean", 5: "category"})
    y = pd.Series(np.where(LABELS == 0, None, Y[:, 0]), dtype="Float64")
    w = pd.Series(LABELS, index=range(103, 0, -1))
    net = regressor([6, 4, 1], weighted=True).finetune((frame, y, w), **QUICK)
    clean = regressor([6, 4, 1], weighted=True).finetune((x, Y[:, 0], LABELS), **QUICK)
    assert_same_weights(net, clean)


def test_columns_are_remembered_and_matched_by_name():
    frame, targets = pd.DataFrame(X, columns=COLUMNS), pd.DataFrame(Y, columns=list("xyz"))
    shuffled = frame[COLUMNS[::-1]].assign(note="text")
    valid = shuffled, targets[list("zxy")]
    net = reloaded(regressor().finetune((frame, targets), valid, **QUICK))
    assert learned(net) == learned(regressor().finetune((X, Y), (X, Y), **QUICK))
    np.testing.assert_array_equal(net.predict(shuffled), net.predict(X))
    with pytest.raises(DataError, match="no column 'd e'"):
        net.predict(frame.drop(columns="d e"))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pd.DataFrame(X, columns=COLUMNS).assign(f="1.5"), "not numeric: 'f'"),
        (pd.DataFrame(X, columns=COLUMNS).assign(g=pd.Timestamp(0)), "not numeric: 'g'"),
        (pd.DataFrame(X, columns=list("abcdea")), "two columns named 'a'"),
        (
            pd.DataFrame(X, columns=COLUMNS).assign(b=pd.array([1] * 102 + [None], "Int64")),
            "NaN in row 102, column 'b'",
        ),
        ([[1, 2, 3, 4, 5, 6]] * 102 + [[1, 2, 3, "4", 5, 6]], "'4' in row 102, column 3.*not text"),
        ([[1, 2, 3, 4, 5, 6]] * 102 + [[1, None, 3, 4, 5, 6]], "NaN in row 102, column 1"),
        (pd.DataFrame(X).assign(last=[1.0] * 102 + [pd.NA]).iloc[:, 1:], "NaN in row 102"),
        ([[1, 2, 3, 4, 5, 6]] * 102 + [[1]], "ragged.*row 102 has 1"),
    ],
)
def test_a_table_that_cannot_be_used_names_the_cause_and_leaves_no_names(x, message):
    net = regressor()
    with pytest.raises(DataError, match=message):
        net.finetune((x, Y))
    assert net.predict(pd.DataFrame(X, columns=list("uvwxyz"))).shape == (103, 3)


@pytest.fixture
def h5(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        yield file


LABEL_FORMS = {
    "array": lambda h5: WORDS,
    "list": lambda h5: WORDS.tolist(),
    "column": lambda h5: WORDS.astype(object)[:, None],
    "series": lambda h5: pd.Series(WORDS, index=range(103, 0, -1)),
    "categories": lambda h5: pd.Series(pd.Categorical(WORDS, ["été", "unused", "Zebra", "b, c"])),
    "pandas array": lambda h5: pd.Series(WORDS).astype("category").values,
    "index": lambda h5: pd.Index(WORDS),
    "frame": lambda h5: pd.DataFrame({"kind": WORDS}),
    "hdf5": lambda h5: h5.create_dataset("y", data=WORDS.tolist(), chunks=(10,)),
}


@pytest.mark.parametrize("form", LABEL_FORMS)
def test_text_labels_are_sorted_into_classes_saved_and_given_back(form, h5):
    labels = LABEL_FORMS[form](h5)
    net = reloaded(classifier().finetune((X, labels), **QUICK))
    clean = classifier().finetune((X, 2 - LABELS), **QUICK)
    assert_same_weights(net, clean)
    assert net.classes.tolist() == ["Zebra", "b, c", "été"]
    assert net.predict(X).tolist() == net.classes[clean.predict(X)].tolist()
    assert net.score(X, labels) == clean.score(X, 2 - LABELS)


def test_bytes_come_back_as_bytes_and_text_can_go_into_a_file(h5):
    labels = np.char.encode(WORDS, "utf-8")
    net = reloaded(classifier().finetune(Items(X, labels), **QUICK))
    assert (net.predict(X) == labels).mean() == net.score(X, WORDS) > 0.5
    out = net.predict(X, out=h5.create_dataset("out", (103,), h5py.string_dtype()))
    assert out[:].tolist() == net.predict(X).tolist()
    with pytest.raises(DataError, match="cannot hold"):
        net.predict(X, out=np.empty(103, "S2"))


def test_text_labels_that_cannot_be_used_are_named():
    with pytest.raises(DataError, match=r"4 classes.*'other'.*3 units"):
        classifier().finetune((X, WORDS), (X[:1], ["other"]))
    with pytest.raises(DataError, match="None in row 102"):
        classifier().finetune((X, [*WORDS[:102], None]))
    with pytest.raises(DataError, match=r"'other' in row 1.*classes are \['Zebra'"):
        classifier().finetune((X, WORDS), epochs=1).score(X[:2], ["été", "other"])
    with pytest.raises(DataError, match="trained on numbers"):
        classifier().finetune((X, LABELS), epochs=1).finetune((X, WORDS))


def test_a_missing_label_of_weight_zero_is_left_out():
    w = np.arange(103) < 102
    net = classifier(weighted=True).finetune((X, [*WORDS[:102], None], w), **QUICK)
    assert_same_weights(net, classifier(weighted=True).finetune((X, WORDS, w), **QUICK))


def test_a_datasets_item_is_fetched_once_for_all_its_parts_and_may_be_random(path):
    items = Items(X, Y)
    regressor().finetune(items, (X, Y), epochs=1, shuffle=False)
    assert items.fetched[-103:] == list(range(103))
    assert len(items.fetched) < 103 + 40  # Its first rows are checked, and name the data.

    class Augmented(Items):
        def __getitem__(self, index):
            return X[index] + np.random.default_rng().normal(size=6) / 100, Y[index]

    for epochs in 1, 2:
        net = regressor().finetune(Augmented(X), epochs=epochs, save_progress=path, resume=True)
    assert len(net.history) == 2


BATCHES = {
    "loader": lambda: DataLoader(Items(X, Y), batch_size=16),
    "no length": lambda: DataLoader(Unsized(), batch_size=16),
    "list": lambda: [(X[n : n + 16], Y[n : n + 16]) for n in range(0, 103, 16)],
}


@pytest.mark.parametrize("form", BATCHES)
@pytest.mark.parametrize("options", [{"accum_steps": 2}, {"train_batches": 5}], ids=str)
def test_an_epoch_of_a_loader_is_a_pass_and_resumes_where_it_was(form, options, path):
    options = options | QUICK | {"algo": "sgd", "hidden_noise": 0, "progress": False}
    expected = regressor().finetune((X, Y), batch_size=16, shuffle=False, **options)

    def fail_once(updates, left=[4, 5, 9]):  # noqa: B006
        if updates in left:
            left.remove(updates)
            raise KeyError
        return 1

    options |= {"save_progress": path, "resume": True, "save_every": 1e-9, "schedule": fail_once}
    for _ in range(4):
        with contextlib.suppress(KeyError):
            net = regressor().finetune(BATCHES[form](), **options)
    assert_same_weights(net, expected, 1e-12)
    assert [row["updates"] for row in net.history] == [row["updates"] for row in expected.history]


def test_batches_that_cannot_be_used_say_why():
    with pytest.raises(DataError, match="only once"):
        regressor().finetune(iter(BATCHES["list"]()))
    with pytest.raises(DataError, match="ran out"):
        regressor().finetune(iter(BATCHES["list"]()).__next__, (X, Y))
    with pytest.raises(DataError, match="cannot be held out"):
        regressor().finetune(lambda: (X[:8], Y[:8]), 0.1)
    with pytest.raises(ConfigurationError, match="no length"):
        regressor().train(BATCHES["no length"](), epochs=1, schedule="cosine")
    with pytest.raises(DataError, match=r"item 1 .*shapes"):
        regressor().predict(Items([X[0], X[1, :3]]))


@pytest.mark.parametrize(("share", "total"), [(0.1, 1000), (0.37, 103), (0.9, 50), (0.001, 2)])
def test_held_out_and_kept_rows_split_the_data_evenly(share, total):
    kept, held = (part.rows(np.arange(part.count)) for part in hold_out(share, total, seed=1))
    assert sorted([*kept, *held]) == list(range(total))
    assert len(held) == max(1, round(share * total))
    assert np.diff([0, *held, total]).max() <= 2 / share


def test_a_share_holds_out_the_same_rows_in_every_call_and_never_trains_on_them():
    reads = []
    net, x = regressor(), Watched(X, reads.append)
    for algo in "layerwise", "adam":
        net.finetune((x, Y), 0.2, algo, epochs=1, batch_size=0)
    held, kept = ({frozenset(read) for read in reads if len(read) == n} for n in (21, 82))
    assert len(held) == len(kept) == 1
    assert held.pop() | kept.pop() == set(range(103))
    for share in 0, 1, -0.1, float("nan"), True:
        with pytest.raises(ConfigurationError, match="valid must be"):
            net.finetune((X, Y), share)


@pytest.mark.parametrize(
    "index", [slice(10, 90), slice(None, None, -2), [5, -1, 5, 70] * 9, LABELS > 0], ids=type
)
def test_rows_is_a_lazy_subset_of_any_form(index, h5):
    expected = regressor().finetune((X[index], Y[index]), 0.25, **QUICK)
    file = h5.create_dataset("x", data=X, chunks=(7, 2), compression="gzip")
    for data in (
        layerwise.rows([file, sparse.csr_array(Y)], index),
        (
            layerwise.rows(layerwise.rows(X, slice(None)), index),
            layerwise.rows(pd.DataFrame(Y), index),
        ),
        layerwise.rows(Items(X, Y), index),
    ):
        assert_same_weights(regressor().finetune(data, 0.25, **QUICK), expected)
    reads = []
    subset = layerwise.rows(Watched(X, reads.append), index)
    assert (len(subset), subset.shape, reads) == (len(X[index]), X[index].shape, [])
    for key in 3, -1, slice(2, 9), (slice(4), 1), [4, 0], slice(0):
        np.testing.assert_array_equal(subset[key], X[index][key])
    np.testing.assert_array_equal(subset, X[index])


def test_rows_refuses_a_bad_index_and_errors_name_the_row_of_the_whole():
    for index, message in ([103], "no row 103"), ([0.5], "whole numbers"), ([True], "length 103"):
        with pytest.raises(DataError, match=message):
            layerwise.rows(X, index)
    x = np.where(np.arange(103)[:, None] == 60, np.nan, X)
    with pytest.raises(DataError, match="row 60"):
        regressor().predict(layerwise.rows(x, slice(50, None)))


def test_pandas_and_scipy_stay_optional():
    script = (
        "import sys; sys.modules.update(pandas=None, scipy=None); import layerwise;"
        "print(layerwise.Classifier([1, 2]).finetune(([[0], [1]], ['a', 'b']), epochs=1).classes)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['a' 'b']\n"


class Flipped(Items):
    """Each fetch flips the row or not, and its target with it."""

    def __getitem__(self, index):
        self.fetched.append(index)
        x = X[index] * np.random.default_rng(len(self.fetched)).choice([-1, 1])
        return x, self.parts[1](x)


def test_inputs_and_targets_of_an_augmented_item_stay_together():
    options, layers = {"epochs": 12, "learning_rate": 0.01}, [6, (8, "linear"), (8, "linear")]
    net = regressor([*layers, 1]).pretrain(Flipped(X, lambda x: x[:1]), freeze=True, **options)
    assert net.score(X, X[:, :1]) > 0.9
    net = layerwise.Autoencoder([*layers, 6], weighted=True, device="cpu")
    assert net.finetune(Flipped(X, lambda x: 1.0), **options).score(X) > 0.9


def test_all_targets_of_an_autoencoder_come_from_one_draw_of_an_item():
    class Fresh(Dataset):
        random = np.random.default_rng(0)

        def __len__(self):
            return 40

        def __getitem__(self, row):
            return (x := self.random.normal(size=4)), x.copy()

    net = layerwise.Autoencoder([4, (4, "linear"), 4], device="cpu")
    for layer in "hid1", "out":
        net.find(layer, "w").set_value(np.eye(4))
    net.add_loss("mse", output_name="hid1")
    assert net.evaluate(Fresh())["loss"] == 0


def test_a_validation_does_not_disturb_a_loader_that_has_one_iterator():
    class Persistent:
        def __iter__(self):
            self.left = BATCHES["list"]()
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop(0)

    class Loader:
        iterator = Persistent()

        def __iter__(self):
            return iter(self.iterator)

    options = QUICK | {"epochs": 4, "train_batches": 3}
    nets = (regressor().finetune(data, **options) for data in (Loader(), BATCHES["list"]()))
    assert_same_weights(*nets)


def test_a_pass_without_an_end_can_be_standardized_and_have_text_labels():
    class Endless:
        def __iter__(self):
            while True:
                yield X[:16], WORDS[:16]

    net = classifier(standardize=True).finetune(Endless(), epochs=1, iteration_size=3)
    assert (len(net.classes), net.history[0]["updates"]) == (3, 3)


def test_a_list_of_two_batches_is_not_two_parts_and_errors_name_the_batch():
    batches = list(DataLoader(Items(X, np.where(X[:, :3] == X[60, 0], np.nan, Y)), batch_size=52))
    with pytest.raises(DataError, match="batch 1's targets hold NaN in row 8"):
        regressor().finetune(batches)


def test_hdf5_elements_that_are_arrays_are_rows(h5):
    records = np.zeros(103, [("x", "f4", (6,)), ("y", "f4", (3,))])
    records["x"], records["y"] = X, Y
    table = h5.create_dataset("table", data=records, chunks=(10,))
    y = h5.create_dataset("y", (103,), np.dtype(("f4", (3,))), chunks=(10,))
    y[:] = Y
    net = regressor().finetune((table.fields("x"), y), **QUICK)
    assert_same_weights(net, regressor().finetune((X, Y), **QUICK))
    with pytest.raises(DataError, match=r"fields\(name\)"):
        net.predict(table)


def test_a_closed_file_is_named_on_every_route(h5):
    closed, net = h5.create_dataset("x", data=X), layerwise.Autoencoder([6, 6], device="cpu")
    h5.close()
    for attempt in (
        lambda: net.finetune(closed),
        lambda: net.finetune([closed]),
        lambda: net.predict(X, out=closed),
        lambda: layerwise.rows((closed, Y), slice(3)),
    ):
        with pytest.raises(DataError, match="closed HDF5 file"):
            attempt()


def test_labels_are_not_squeezed_into_a_narrow_out():
    net = classifier([6, 300])
    net.find("out", "b").set_value(np.arange(300))
    with pytest.raises(DataError, match="cannot hold the label 299"):
        net.predict(X, out=np.empty(103, "u1"))
