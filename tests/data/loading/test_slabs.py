"""Files larger than their buffer, and the threads that read ahead."""

import contextlib
import io
import threading

import h5py
import numpy as np
import pytest

import layerwise
from layerwise import DataError, TrainingWarning
from layerwise.data.loading import slabs
from layerwise.data.sources import buffers, readers

from ...helpers import (
    Watched,
    assert_same_weights,
    classifier,
    ignore_advice,
    is_training,
    learned,
    randomized,
    regression,
    regressor,
)

pytestmark = ignore_advice

ROWS = 6001
X = np.random.default_rng(0).normal(size=(ROWS, 16)).astype(np.float32)
NUMBERS = np.arange(ROWS)
LABELS = NUMBERS * 4 // ROWS
CHUNKS = {
    "rows": (20, 16),
    "tiles": (50, 3),
    "single rows": (1, 16),
    "contiguous": None,
    "memmap": None,
}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    """The data is then six windows long."""
    monkeypatch.setattr(slabs, "WINDOW_BYTES", 2**17)
    monkeypatch.setattr(slabs, "MIN_SLABS", 8)
    monkeypatch.setattr(readers, "MIN_SLAB_BYTES", 2**11)
    monkeypatch.setattr(readers, "PIECE_BYTES", 2**11)


class CountedFile(io.BytesIO):
    bytes_read = 0

    def readinto(self, buffer):
        self.bytes_read += len(buffer)
        return super().readinto(buffer)


@pytest.fixture
def stored(tmp_path):
    """Gives the dataset and its file, which is opened without a cache of chunks."""
    with contextlib.ExitStack() as stack:

        def store(layout, chunks=None):
            if layout == "memmap":
                np.save(tmp_path / "x.npy", X)
                return np.load(tmp_path / "x.npy", mmap_mode="r"), None
            file, chunks = CountedFile(), chunks or CHUNKS[layout]
            with h5py.File(file, "w") as h5:
                h5.create_dataset("x", data=X, chunks=chunks, compression=chunks and "gzip")
            return stack.enter_context(h5py.File(file, rdcc_nbytes=0))["x"], file

        yield store


def batches_seen(x, index=slice(None), epochs=1, **options):
    """The numbers of the rows in each batch, checked to have come with their own inputs."""
    seen = []

    def loss(output, target):
        if is_training(output):
            seen.append(target[:, 0].long().numpy())
            np.testing.assert_array_equal(output.detach(), X[seen[-1]])
        return output * 0

    net = regressor([16, 16], loss=loss)
    net.find("out", "w").set_value(np.eye(16))
    y = np.broadcast_to(NUMBERS[:, None], X.shape)
    data = layerwise.rows((x, y), index)
    net.finetune(data, (X[:1], y[:1]), "sgd", epochs=epochs, **{"batch_size": 100} | options)
    return seen


@pytest.mark.parametrize("layout", CHUNKS)
def test_an_epoch_of_a_sorted_file_is_mixed_and_has_each_row_once(layout, stored):
    seen = batches_seen(stored(layout)[0], epochs=2)
    first, second = np.concatenate(seen).reshape(2, ROWS)
    assert (np.sort(first) == NUMBERS).all()
    assert (np.sort(second) == NUMBERS).all()
    assert (first != second).mean() > 0.9
    shares = np.array([np.bincount(LABELS[rows], minlength=4) for rows in seen if len(rows) == 100])
    assert shares.min() >= 8
    assert shares.std() < 1.3 * np.sqrt(100 * 0.25 * 0.75)  # As with a perfect shuffle, nearly.


@pytest.mark.parametrize("layout", ["rows", "tiles"])
@pytest.mark.parametrize(
    "index",
    [slice(None), slice(7, 5000), np.random.default_rng(0).permutation(ROWS)[:5000]],
    ids=["all", "slice", "unsorted"],
)
def test_each_chunk_is_read_about_once_an_epoch(layout, index, stored):
    x, file = stored(layout)
    seen = batches_seen(x, index, epochs=2)
    assert (np.sort(np.concatenate(seen)) == np.sort(NUMBERS[index]).repeat(2)).all()
    assert 1.5 < file.bytes_read / len(file.getvalue()) < 2.3


def test_reading_in_order_reads_each_chunk_once_whatever_its_shape(stored):
    x, file = stored("tiles", chunks=(1500, 2))
    net = randomized(regressor([16, 2], standardize=True))
    np.testing.assert_array_equal(net.predict(x), net.predict(X))
    net.finetune((x, X[:, :2]), (X[:1], X[:1, :2]), epochs=1, shuffle=False)
    naming = 1500 / ROWS  # The first rows are read once more, to name the data.
    assert file.bytes_read / len(file.getvalue()) == pytest.approx(3 + naming, abs=0.1)


def test_chunks_of_whole_columns_work_and_draw_advice(stored, monkeypatch):
    monkeypatch.setattr(slabs, "MAX_WINDOW_BYTES", 2**17)
    with pytest.warns(TrainingWarning, match="chunks of 6,001 rows.*about 4 times"):
        seen = batches_seen(stored("tiles", chunks=(ROWS, 1))[0])
    assert (np.sort(np.concatenate(seen)) == NUMBERS).all()


@pytest.mark.parametrize(
    "options", [{"micro_batch": 700}, {"prefetch": True}, {"memory_budget": "1GB"}], ids=str
)
def test_the_order_depends_on_no_memory_option_even_for_batches_beyond_a_window(options, stored):
    x, _ = stored("rows")
    plain, other = (batches_seen(x, batch_size=2500, **given) for given in ({}, options))
    assert (np.concatenate(plain) == np.concatenate(other)).all()


def test_the_index_of_chunks_is_not_kept_and_the_files_setting_is(stored):
    x, _ = stored("tiles", chunks=(1, 4))
    file = x.file.id
    before = file.get_mdc_config().max_size
    regressor([16, 2]).predict(x)
    assert file.get_mdc_size()[2] <= 2**17
    assert file.get_mdc_config().max_size == before
    x[:]
    assert file.get_mdc_size()[2] > 2**18


def test_a_buffer_on_disk_holds_what_one_in_memory_does(tmp_path):
    values = np.arange(2**19, dtype=">f4").reshape(-1, 8)
    for room in buffers.BufferConfig(), buffers.BufferConfig(tmp_path, memory_bytes=0):
        buffer = buffers.Buffer(values.shape, values.dtype, room)
        buffer[:, :3], buffer[:, 3:] = values[:, :3], values[:, 3:]
        np.testing.assert_array_equal(buffer[NUMBERS[::-1]], values[NUMBERS[::-1]])
    assert not list(tmp_path.iterdir())


def test_a_run_resumes_in_the_middle_of_a_window_even_from_another_layout(stored, path):
    def run(x, **saving):
        net = classifier([16, 5, 4], weighted=True)
        options = {"epochs": 5, "batch_size": 300, "train_batches": 5, "keep_best": False}
        return net, net.itertrain((x, LABELS, NUMBERS % 3), 0.05, **options, **saving)

    unbroken, epochs = run(stored("rows")[0])
    list(epochs)
    for x in stored("rows")[0], stored("tiles")[0], X, stored("memmap")[0], stored("rows")[0]:
        net, epochs = run(x, save_progress=path, resume=True)
        with contextlib.closing(epochs):
            next(epochs)
    assert_same_weights(net, unbroken)
    assert learned(net) == learned(unbroken)


def test_predictions_go_into_a_compressed_dataset_a_whole_chunk_at_a_time():
    net, file = randomized(regressor([16, 2])), CountedFile()
    with h5py.File(file, "w", rdcc_nbytes=0) as h5:
        out = h5.create_dataset("y", (ROWS, 2), "f8", chunks=(1000, 1), compression="gzip")
        net.predict(X, out=out)
        assert file.bytes_read == 0
        np.testing.assert_array_equal(out[:], net.predict(X))


def test_the_next_batch_is_read_while_this_one_trains_but_never_while_the_caller_runs():
    (x, y), arrived, readers_alive = regression(96), threading.Semaphore(0), []
    before = threading.active_count()

    def note(rows):
        if len(rows) == 32 and rows[0]:
            arrived.release()

    def wait_for_the_next_batch(output, target):
        if is_training(output) and not (target[0].numpy() == y[64]).all():
            assert arrived.acquire(timeout=30)
        return output - target

    net = regressor(loss=wait_for_the_next_batch)
    for _ in net.itertrain((Watched(x, note), y), (x, y), epochs=2, shuffle=False):
        readers_alive.append(threading.active_count() - before)
    assert readers_alive == [0, 0]


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_readers_error_reaches_the_caller_in_its_turn_with_progress_saved(
    prefetch, path, monkeypatch
):
    monkeypatch.undo()  # The hash then reads all rows at once.
    (x, y), before, threads = regression(), threading.active_count(), set()

    def fail(rows):
        threads.add(threading.current_thread())
        if rows[0] == 64:
            raise ZeroDivisionError("in the reader")

    options = {"epochs": 1, "shuffle": False, "keep_best": False, "prefetch": prefetch, "lr": 1e-3}
    with pytest.raises(ZeroDivisionError, match="in the reader"):
        regressor().finetune((Watched(x, fail), y), (x, y), save_progress=path, **options)
    assert threading.active_count() == before
    assert len(threads) == 1 + prefetch
    assert_same_weights(layerwise.load(path), regressor().finetune((x[:64], y[:64]), **options))


@pytest.mark.parametrize("way_out", ["close", "loss", "closed file", "damaged chunk"])
def test_no_thread_outlives_its_run(way_out, stored):
    (x, file), before, calls = stored("rows"), threading.active_count(), []

    def loss(output, target):
        calls.append(is_training(output))
        if way_out == "loss" and sum(calls) == 3:
            raise KeyError
        return (output - target) ** 2

    options = {"prefetch": True, "train_batches": 4, "batch_size": 100, "patience": None}
    epochs = regressor([16, 16], loss=loss).itertrain((x, X), (X[:9], X[:9]), **options)
    expected = {"close": GeneratorExit, "loss": KeyError}.get(way_out, DataError)
    with pytest.raises(expected, match="closed while" if way_out == "closed file" else None):
        next(epochs)
        if way_out == "close":
            epochs.throw(GeneratorExit)
        elif way_out == "closed file":
            x.file.close()
        else:
            start = x.id.get_chunk_info(150).byte_offset
            file.getbuffer()[start : start + 50] = bytes(50)
        for _ in range(40):
            next(epochs)
    assert threading.active_count() == before
