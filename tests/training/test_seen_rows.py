"""Rows that one call has trained on are not held out by the next as if they were new."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

import layerwise
from layerwise.network.seen_rows import SeenRows, Split

from ..helpers import LAYERS, assert_same_weights, regression, regressor

X, Y = DATA = regression(200)
OTHER = regression(200, seed=5)
SHORT = {"patience": 1, "epochs": 2}  # Patience needs validation, as leaving out epochs does.


class Augmented(Dataset):
    def __init__(self, random):
        self.random = random

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.01 * self.random.random(6), Y[index]


def tensors():
    return TensorDataset(*map(torch.from_numpy, DATA))


FORMS = {
    "arrays": lambda: (X.copy(), Y.copy()),
    "frame": lambda: (pd.DataFrame(X, columns=list("abcdef")), Y),
    "dataset": tensors,
    "global draws": lambda: Augmented(np.random),
    "own draws": lambda random=np.random.default_rng(0): Augmented(random),  # noqa: B008
    "shuffled loader": lambda: DataLoader(tensors(), 16, shuffle=True),
    "loader": lambda: DataLoader(tensors(), 16),
    "list": lambda: list(zip(np.split(X, 10), np.split(Y, 10), strict=True)),
}


def no_validation():
    return pytest.warns(layerwise.TrainingWarning, match="has no validation.*valid=0.1")


def is_validated(net):
    return net.history[-1]["valid"] is not None


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_data_that_trained_whole_is_not_split_later(form):
    net = regressor(standardize="auto").pretrain(form(), epochs=1)
    with no_validation():
        net.finetune(form(), **SHORT)
    assert not is_validated(net) and "valid" not in net.chosen


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_later_call_holds_out_the_share_that_an_earlier_one_did(form):
    net = regressor().pretrain(form(), 0.1, epochs=1).finetune(form(), **SHORT)
    assert net.chosen["valid"] == 0.1 and not net._state.seen.has_trained_on_validation


def test_a_call_without_epochs_still_ends():
    net = regressor().pretrain(DATA, epochs=1)
    with no_validation() as caught:
        net.finetune(DATA, callback=lambda row: row["epoch"] == 3)
    assert len(caught) == 1 and net.chosen["epochs"] and not is_validated(net)


@pytest.mark.parametrize("form", ["frame", "dataset", "shuffled loader"])
def test_the_rows_are_known_in_another_form(form):
    net = regressor().finetune(DATA, epochs=1)
    with no_validation():
        net.finetune(FORMS[form](), **SHORT)


def test_a_raw_table_is_known_again():
    table = pd.DataFrame({"a": np.where(X[:, 0] > 1, np.nan, X[:, 0]), "b": ["p", "q"] * 100})
    data = table, np.where(Y[:, 0] > 0, "yes", "no")
    net = layerwise.Classifier(["auto", 4, "auto"], prepare=True).pretrain(data, epochs=1)
    with no_validation():
        net.finetune(data, **SHORT)


def test_other_data_is_split_as_usual():
    net = regressor().finetune(DATA, epochs=1).finetune(OTHER, **SHORT)
    assert net.chosen["valid"] == 0.2 and not net._state.seen.has_trained_on_validation


@pytest.mark.parametrize("how", ["file", "copy", "load", "model", "layers"])
def test_the_memory_goes_with_the_weights(how, path):
    (first := regressor().finetune(DATA, epochs=1)).save(path)
    net = layerwise.load(path) if how == "file" else copy.deepcopy(first)
    if how not in ("file", "copy"):
        (net := regressor(LAYERS)).load(first if how == "model" else path, strict=how == "load")
    with no_validation():
        net.finetune(DATA, **SHORT)


def test_another_seed_would_hold_out_rows_that_trained(path):
    regressor(rng=1).finetune(DATA, **SHORT).save(path)
    (net := regressor(rng=2)).load(path)
    with no_validation():
        net.finetune(DATA, **SHORT)


def test_deferred_pretraining_leaves_out_the_rows_that_validate():
    deferred = regressor().pretrain(epochs=1).finetune(DATA, **SHORT)
    assert_same_weights(deferred, regressor().pretrain(DATA, 0.2, epochs=1).finetune(DATA, **SHORT))
    assert is_validated(deferred) and not deferred._state.seen.has_trained_on_validation


@pytest.mark.parametrize(
    ("first", "train", "valid"), [(None, DATA, 0.1), (0.2, DATA, 0.1), (None, OTHER, DATA)]
)
def test_the_callers_own_choice_of_seen_rows_is_warned_of_and_remembered(first, train, valid, path):
    net = regressor().finetune(DATA, first, epochs=1)
    with pytest.warns(layerwise.TrainingWarning, match="has trained on these validation rows"):
        net.finetune(train, valid, epochs=1).save(path)
    assert layerwise.load(path)._state.seen.has_trained_on_validation


def test_training_on_the_validation_rows_afterwards_is_remembered():
    net = regressor().finetune(DATA, 0.1, epochs=1)
    assert not net._state.seen.has_trained_on_validation
    assert net.finetune(DATA, epochs=1)._state.seen.has_trained_on_validation


def test_a_script_that_runs_again_resumes_without_validation(tmp_path):
    def script():
        net = regressor().pretrain(DATA, epochs=1, save_progress=tmp_path / "a", resume=True)
        return net.finetune(DATA, save_progress=tmp_path / "b", resume=True, **SHORT)

    with no_validation():
        first = script()
    assert_same_weights(again := script(), first)
    assert again._state.seen == first._state.seen


def test_a_refused_call_is_not_remembered():
    net, y = regressor(), np.full_like(Y, np.nan)
    with pytest.raises(layerwise.DataError):
        net.finetune((X, y), epochs=1)
    assert is_validated(net.finetune(DATA, **SHORT))


def test_only_the_latest_thousand_sets_are_remembered():
    seen = SeenRows().after(SeenRows([Split(str(number)) for number in range(1001)]))
    assert not seen.has_trained_on(Split("0")) and seen.has_trained_on(Split("1"))


def loaded_by_one(rank, path):
    net = layerwise.load(path, "cpu") if rank == 0 else regressor()
    with no_validation():
        return is_validated(net.finetune(DATA, **SHORT))


def test_all_processes_go_by_what_the_first_has_seen(worker_pools, path):
    regressor().finetune(DATA, epochs=1).save(path)
    assert worker_pools[2].results(loaded_by_one, path) == [False, False]
