"""For random tables, a row's prediction depends on that row alone, in whatever form it comes."""

import numpy as np
import pandas as pd
import pytest
import torch

import layerwise

from ..helpers import classifier, ignore_advice, regressor

pytestmark = ignore_advice
ROWS = 80
DATE_FORMATS = "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"


def days(random):
    return pd.Timestamp("2020-01-13") + pd.to_timedelta(random.integers(0, 900, ROWS), "D")


COLUMNS = {
    "float": lambda r: r.normal(r.normal() * 100, 10 ** r.uniform(-2, 3), ROWS).round(
        r.integers(2, 6)
    ),
    "whole": lambda r: r.integers(-5, 10 ** r.integers(1, 7), ROWS),
    "thousands": lambda r: [f"{x:,.2f}" for x in r.uniform(0, 1e5, ROWS)],
    "whole thousands": lambda r: [f"{x:,}" for x in r.integers(0, 3000, ROWS)],
    "money": lambda r: [f"${x:.2f}" for x in r.uniform(0, 99, ROWS)],
    "word": lambda r: r.choice(["red", "Red", "dark, green", 'say "b"', "é", "rare"], ROWS),
    "code": lambda r: r.choice(["007", "012", "130"], ROWS),
    "flag": lambda r: r.random(ROWS) < 0.3,
    "date": days,
    "date as text": lambda r: days(r).strftime(DATE_FORMATS[r.integers(3)]),
    "moment": lambda r: days(r) + pd.to_timedelta(r.integers(0, 86400, ROWS), "s"),
    "time": lambda r: [f"{x // 60:02}:{x % 60:02}" for x in r.integers(0, 1440, ROWS)],
    "empty": lambda r: np.full(ROWS, np.nan),
}


def random_table(random, kinds):
    chosen = ["float", *random.choice(kinds, random.integers(1, 6))]
    frame = pd.DataFrame({f"{x} {n}": COLUMNS[x](random) for n, x in enumerate(chosen)})
    for name in frame.columns[random.random(frame.shape[1]) < 0.4]:
        frame[name] = frame[name].mask(random.random(ROWS) < 0.1)
    return frame


@pytest.mark.parametrize("seed", range(24))
def test_a_rows_prediction_is_the_same_in_any_company_order_and_form(seed, tmp_path):
    random = np.random.default_rng(seed)
    frame = random_table(random, list(COLUMNS) if seed % 4 else ["float", "whole", "empty"])
    y, csv, parquet = random.integers(3, size=ROWS), tmp_path / "t.csv", tmp_path / "t.parquet"
    net = (classifier if seed % 3 else regressor)(["auto", 8, "auto"], prepare=True)
    if seed % 2:  # It learns from the first 60 rows, so the others may hold new values.
        frame[:60].assign(y=y[:60]).to_csv(csv, index=False)
        net.finetune(csv, target="y", epochs=2, lr=0.05)
    else:
        net.finetune((frame[:60], y[:60]), epochs=2, lr=0.05)
    net.save(tmp_path / "net.pkl")
    predict = "predict_proba" if seed % 3 else "predict"
    wanted = getattr(net, predict)(frame)
    assert len(np.unique(wanted, axis=0)) > 10
    for model in net, layerwise.load(tmp_path / "net.pkl"):
        module = model.to_torch(prepared=True)
        for count in 1, 1, 7, ROWS:
            rows = random.permutation(ROWS)[:count]
            some = frame.iloc[rows, random.permutation(frame.shape[1])]
            some.to_csv(csv, index=False, sep=random.choice([",", ";", "\t"]))
            some.to_parquet(parquet, index=False)
            found = [getattr(model, predict)(x) for x in (some, csv, parquet, some.to_dict("list"))]
            found.append(module(torch.tensor(model.prepared(some))).detach())
            if not seed % 4:
                found.append(module(torch.tensor(frame.iloc[rows].to_numpy(float))).detach())
            for each in found:
                np.testing.assert_allclose(each, wanted[rows], atol=1e-9)
