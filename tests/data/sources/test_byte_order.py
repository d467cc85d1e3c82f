"""Big-endian columns, as FITS and netCDF files give them, mean what native ones do."""

import numpy as np
import pandas as pd
import pytest

import layerwise

from ...helpers import ignore_advice, regression

pytestmark = ignore_advice
X, Y = regression(60)


def records(order):
    kinds = {"a": "f8", "b": "i4", "c": "f4", "text": "U2", "day": "M8[s]"}
    table = np.zeros(len(X), [(name, order + kind) for name, kind in kinds.items()])
    table["a"], table["b"], table["c"] = X[:, 0], X[:, 1] * 1000, X[:, 2]
    table["text"] = np.where(X[:, 3] > 0, "up", "no")
    table["day"] = np.datetime64("2020-01-01") + (X[:, 4] * 99).astype(int)
    return table


def numbers(order):
    return pd.DataFrame(records(order)[["a", "b", "c"]])


FORMS = {
    "records": (records, True),
    "table": (lambda order: pd.DataFrame(records(order)), True),
    "numbers": (numbers, False),
    "rows": (lambda order: layerwise.rows(numbers(order), np.arange(60)[::-1]), False),
}


@pytest.mark.parametrize(("form", "prepare"), FORMS.values(), ids=FORMS)
def test_big_endian_columns_train_and_predict_alike(form, prepare):
    def predictions(order):
        x, y = (
            form(order),
            pd.DataFrame(Y.astype(order + "f8"), getattr(form(order), "index", None), list("uvw")),
        )
        net = layerwise.Regressor(["auto", 4, 3], prepare=prepare, rng=1, device="cpu")
        return net.finetune((x, y), valid=0.2, epochs=1).predict(x)

    np.testing.assert_array_equal(predictions(">"), predictions("<"))


def test_the_callers_frame_stays_as_it_is():
    frame = numbers(">")
    layerwise.Regressor([3, 4, 3], device="cpu").finetune((frame, Y), epochs=1)
    assert not any(dtype.isnative for dtype in frame.dtypes)
