"""A loss that is not finite is blamed on a row if a row is the cause, and only then."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import layerwise

from ..helpers import ignore_advice, regression, regressor

pytestmark = ignore_advice


def relative(output, targets):
    return (output - targets).square().sum(-1) / targets.square().sum(-1)


def without_a_slope(output, targets):
    return (output - targets).square().sum(-1) + ((output.square() + 1) * targets.abs()).sum(
        -1
    ).sqrt()


@pytest.mark.parametrize("loss", [relative, without_a_slope])
@pytest.mark.parametrize("options", [{}, {"algo": "layerwise", "freeze": True}, {"micro_batch": 1}])
def test_a_training_row_is_named_and_the_rate_is_not_blamed(loss, options):
    x, y = regression()
    y[77] = 0
    with pytest.raises(layerwise.DivergenceError, match="row 77 of the training") as caught:
        regressor(loss=loss).train((x, y), regression(seed=1), epochs=1, lr=1e-7, **options)
    assert "learning_rate" not in str(caught.value)


@pytest.mark.parametrize("row", range(5))
def test_a_row_has_its_own_number_whether_it_is_held_out_or_not(row):
    x, y = regression()
    y[row] = 0
    with pytest.raises(layerwise.DivergenceError, match=f"row {row} of"):
        regressor(loss=relative).finetune((x, y), 0.5, epochs=1)


@pytest.mark.parametrize("valid", [None, regression(seed=1)])
def test_a_row_of_a_loader_is_counted_from_the_start_of_a_pass(valid):
    x, y = regression()
    y[77] = 0
    loader = DataLoader(TensorDataset(torch.tensor(x), torch.tensor(y)), batch_size=10)
    with pytest.raises(layerwise.DivergenceError, match="row 77 of one pass over the training"):
        regressor(loss=relative).finetune(loader, valid, epochs=1)


def test_the_search_of_an_endless_stream_ends():
    x, y = regression()

    class Endless:
        def __iter__(self):
            return itertools.chain([(x, y)] * 3, [(x, 0 * y)], itertools.repeat((x, y)))

    with pytest.raises(layerwise.DivergenceError):
        regressor(loss=relative).finetune(Endless(), (x, y), epochs=1, train_batches=5)

    class Sound:
        def __iter__(self):
            return itertools.repeat((x, y))

    with pytest.raises(layerwise.DivergenceError, match="learning_rate=1000 is high"):
        regressor().finetune(Sound(), (x, y), "sgd", lr=1000, epochs=1, train_batches=200)


def test_a_target_whose_square_overflows_is_named():
    x, y = regression()
    y[40, 1] = 1e30
    with pytest.raises(layerwise.DivergenceError, match="row 40 of the validation"):
        regressor(dtype="float32").train(regression(), (x, y), epochs=1)


@pytest.mark.parametrize("keep_best", [True, False])
def test_a_rate_that_is_too_high_is_not_blamed_on_a_row(keep_best):
    with pytest.raises(layerwise.DivergenceError, match="learning_rate=1000 is high"):
        regressor().train(regression(), algo="sgd", lr=1000, epochs=50, keep_best=keep_best)
