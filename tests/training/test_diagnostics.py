"""A loss that is not finite is blamed on a row if a row is the cause, and only then."""

import pytest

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


def test_a_target_whose_square_overflows_is_named():
    x, y = regression()
    y[40, 1] = 1e30
    with pytest.raises(layerwise.DivergenceError, match="row 40 of the validation"):
        regressor(dtype="float32").train(regression(), (x, y), epochs=1)


@pytest.mark.parametrize("keep_best", [True, False])
def test_a_rate_that_is_too_high_is_not_blamed_on_a_row(keep_best):
    with pytest.raises(layerwise.DivergenceError, match="learning_rate=1000 is high"):
        regressor().train(regression(), algo="sgd", lr=1000, epochs=50, keep_best=keep_best)
