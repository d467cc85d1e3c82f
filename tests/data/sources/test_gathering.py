"""Rows in memory are checked once, unless the caller's code has had a turn."""

import numpy as np
import pytest
import torch

import layerwise
from layerwise import DataError

from ...helpers import (
    assert_same_weights,
    classification,
    ignore_advice,
    regression,
    regressor,
    weights,
)

pytestmark = ignore_advice

LAYERS = [100, 5, 3]


def test_a_wide_row_is_checked_once_in_a_call(monkeypatch):
    class Watching(np.ndarray):
        def argmax(self):
            checked.append(len(self) * (self.shape[1] == LAYERS[0]))
            return np.asarray(self).argmax()

    def watched(self, some, *more):
        return are_in_range(self, some.view(Watching), *more)

    owner, checked = layerwise.data.sources.gathering._OnHost, []
    are_in_range = owner._are_in_range
    monkeypatch.setattr(owner, "_are_in_range", watched)
    regressor(LAYERS, dtype="float32").finetune(regression(64, 100), epochs=4)
    assert sum(checked) == 64


@pytest.mark.parametrize("turn", ["callback", "itertrain"])
@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
def test_data_that_the_caller_spoils_between_epochs_is_refused(turn, form):
    (x, y), net = regression(64, 100), regressor([100, (5, "tanh"), 3], dtype="float32")

    def spoil(row):
        x[40, 7] = np.inf

    with pytest.raises(DataError, match="inf in row 40, column 7"):
        if turn == "callback":
            net.finetune((form(x), y), epochs=3, callback=spoil)
        for losses in net.itertrain((form(x), y), epochs=3):
            spoil(losses)


def from_both_places(card, kind, options):
    x, y = classification() if kind == "Classifier" else regression()
    data = [x] if kind == "Autoencoder" else [x, y]
    found = []
    for parts in data, [torch.from_numpy(part).to("card") for part in data]:
        net = getattr(layerwise, kind)([6, 9, 8, 6 if len(data) == 1 else 3], device="card")
        net.pretrain(parts, valid=0.2, epochs=2, learning_rate=0.01, **options)
        found.append(weights(net) | {"predicted": net.predict(parts[0])})
    return found


@pytest.mark.parametrize("options", [{}, {"freeze": True, "shuffle": False}], ids=str)
@pytest.mark.parametrize("kind", ["Regressor", "Classifier", "Autoencoder"])
def test_data_on_the_card_gives_the_same_bits(on_card, kind, options):
    assert_same_weights(*on_card(from_both_places, kind, options))


def refusal_on_card(card, part, value):
    data = [torch.from_numpy(each).to("card") for each in classification()]
    data[part][77] = value
    try:
        layerwise.Classifier([6, 9, 3], device="card").finetune(data, epochs=1)
    except DataError as error:
        return str(error)


@pytest.mark.parametrize(
    ("part", "value", "shown"), [(0, np.nan, "NaN"), (1, 3, "3"), (1, -1, "-1")]
)
def test_a_fault_in_data_on_the_card_is_named(on_card, part, value, shown):
    assert f"hold {shown} in row 77" in on_card(refusal_on_card, part, value)
