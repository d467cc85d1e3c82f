"""Passes over the data: hashes, conversions and checks, and what the plan counts for them."""

import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import layerwise
from layerwise import DataError
from layerwise.core.errors import MismatchError
from layerwise.data import fingerprints, statistics
from layerwise.data.loading.order import DataSize
from layerwise.data.opening import open_data
from layerwise.data.parts import DataSpec
from layerwise.data.sources import readers, selections
from layerwise.data.sources.buffers import BufferConfig
from layerwise.data.sources.source import Source
from layerwise.planning.inference import plan_inference

from ...helpers import Watched, ignore_advice, regression, regressor

pytestmark = ignore_advice

X, Y = regression(20_000)
X = X * (X > 0)  # With -0.0.
QUICK = {"epochs": 1, "train_batches": 1, "valid_batches": 1, "resume": True}


def opened(data, net=None):
    state = (net or regressor())._state
    return open_data(DataSpec(state, state.losses, state.weighted, BufferConfig()), data)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("part", range(3))
def test_a_change_of_any_one_value_stops_a_resume(part, path):
    data = [X.copy(), Y.copy(), np.ones(len(X))]
    regressor(weighted=True).finetune(data, save_progress=path, **QUICK)
    data[part][70] += 1  # Between the sampled rows.
    with pytest.raises(MismatchError, match="training data holds other values"):
        regressor(weighted=True).finetune(data, save_progress=path, **QUICK)


def test_hashes_are_the_same_in_every_form_and_piece(path, monkeypatch):
    expected = fingerprints.fingerprint(opened((X, Y)))["hashes"]
    monkeypatch.setattr(readers, "PIECE_BYTES", 2**15)
    with h5py.File(path, "w") as file:
        forms = [file.create_dataset("x", data=X, chunks=(999, 2)), pd.DataFrame(X)]
        for x in *forms, sparse.csc_array(X), np.asfortranarray(X, ">f8"):
            assert fingerprints.fingerprint(opened((x, Y)))["hashes"] == expected


def test_a_large_file_is_sampled_widely_and_still_matches_its_array(path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_FILE_VALUES", 1000)
    x, y, reads = np.tile(X, (5, 1)), np.tile(Y, (5, 1)), []
    fingerprints.fingerprint(opened((Watched(x, reads.extend), y)))
    assert len(reads) == 256 * 64
    assert np.diff(np.unique([0, *reads, len(x) - 1])).max() < len(x) / 256
    regressor().finetune((x, y), save_progress=path, **QUICK)
    regressor().finetune((Watched(x, len), y), save_progress=path, **QUICK)
    x[-1] += 1
    with pytest.raises(MismatchError):
        regressor().finetune((Watched(x, len), y), save_progress=path, **QUICK)


def test_a_run_that_met_a_bad_value_resumes_once_that_is_mended(path):
    x, options = X[:200].copy(), {"epochs": 1, "shuffle": False, "save_progress": path}
    x[151] = np.nan
    with pytest.raises(DataError, match="row 151"):
        regressor().finetune((x, Y[:200]), (X[:9], Y[:9]), **options)
    assert path.exists()
    regressor().finetune((X[:200], Y[:200]), (X[:9], Y[:9]), resume=True, **options)


def test_held_out_rows_do_not_overflow_32_bits():
    kept, held = selections.hold_out(0.1, 200_000, 0)
    rows = [each.rows(np.arange(each.count, dtype=np.int32)) for each in (kept, held)]
    np.testing.assert_array_equal(np.sort(np.concatenate(rows)), np.arange(200_000))


def test_wide_rows_are_checked_and_hashed_one_at_a_time():
    x = np.ones((16, 2**18), np.uint8)
    data = opened((x, Y[:16]), regressor([2**18, 3]))
    for work in statistics.warn_if_badly_scaled, fingerprints.fingerprint:
        assert peak_of(lambda work=work: work(data)) < 32 * 2**18


@pytest.mark.parametrize("form", [sparse.csc_matrix, sparse.coo_array])
def test_a_sparse_matrix_is_put_in_row_order_by_pieces(form, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "PIECE_BYTES", 2**19)
    x = np.tile(X, (1, 10)) * (np.arange(len(X)) % 7 > 0)[:, None]
    source = Source("inputs", matrix := form(x), buffering=BufferConfig(tmp_path, 2**20))
    assert peak_of(lambda: source.read(slice(0, 1))) < matrix.data.nbytes / 2
    np.testing.assert_array_equal(source.read(slice(0, len(x))), x)


def test_a_frame_is_not_copied_to_put_its_columns_in_order():
    frame, names = pd.DataFrame(np.ones((10**5, 6))), tuple("305142")
    assert peak_of(lambda: Source("inputs", frame, names).read(np.arange(9))) < 10**5


def test_the_plan_knows_what_reading_a_file_takes(path):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (2**18, 6), "f", chunks=(2**18, 1), fillvalue=0)
        data = opened((x, np.broadcast_to(0, (2**18, 3))))
        assert DataSize.of(data).reading_bytes >= 4 * 2**20


def test_wide_rows_are_predicted_few_at_a_time():
    for inputs, rows in (2**16, 256), (10**6, 16), (10**7, 1):
        plan = plan_inference(
            layerwise.Regressor([inputs, 1], device="cpu")._state, shape=(inputs,)
        )
        assert plan.rows == rows


def test_an_order_is_charged_for_only_if_it_is_made():
    net = layerwise.Regressor([2, 8, 1], device="cpu")
    few, plain, shuffled = (
        net.plan(rows=rows, shuffle=shuffle, batch_size=32, epochs=1).peak_bytes
        for rows, shuffle in [(1000, False), (10**7, False), (10**7, True)]
    )
    assert few == plain < shuffled - 15 * 10**7


@pytest.mark.parametrize("steps", [1, 3])
def test_the_plan_counts_the_batches_that_a_stream_holds(steps):
    def batch():
        return np.ones((64, 4096)), np.ones((64, 1))

    def train(budget):
        net = regressor([4096, 1], dtype="float32", memory_budget=budget)
        net.finetune(batch, epochs=1, train_batches=9, valid_batches=4, accum_steps=steps)

    def least(work):
        with pytest.raises(layerwise.MemoryBudgetError) as refused:
            work(1)
        return refused.value.needed_bytes

    budget, options = least(train), {"batch_size": 64, "accum_steps": steps}
    counted = budget - least(
        lambda x: regressor([4096, 1], dtype="float32").plan(memory_budget=x, **options)
    )
    assert 2**22 < peak_of(lambda: train(budget)) <= counted + 2**21 + 2**19
