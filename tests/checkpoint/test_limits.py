"""What a file may claim, with a correct checksum."""

import functools
import gzip
import io
import json
import operator
import tracemalloc

import pytest

import layerwise
from benchmarks.damage import DATA, sealed, split
from layerwise import CheckpointError
from layerwise.checkpoint import container, limits

from ..helpers import regressor
from .test_files import as_bytes

VERSION, TEXT, CHUNKS = split((DATA / "formats/2/progress.pkl").read_bytes())
CURRENT = "run.progress.current"


def forged(path, value):
    header = json.loads(TEXT)
    *above, last = (int(key) if key.isdigit() else key for key in path.split("."))
    functools.reduce(operator.getitem, above, header)[last] = value
    return sealed(VERSION, json.dumps(header).encode(), CHUNKS)


def assert_refused_in_little_memory(call, words):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=words):
            call()
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20
    finally:
        tracemalloc.stop()


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("model.layers", [4] * 10_001, "limit is 10,000"),
        ("model.layers.1.size", 2**26 + 1, "from 1 to 67,108,864"),
        ("model.layers.1.size", 2**26, "no model/hid1.w of shape"),
        ("model.losses", [{"name": "mse", "is_custom": False}] * 1001, "1,001 losses"),
        ("model.history", nested(99), "nested more than 100"),
        ("model.seed", float("inf"), "damaged"),
        ("model.dtype", "float32", "not of the model's dtype"),
        ("tensors.0.shape", [2**40, 4], "impossible shape"),
        ("tensors.0.shape", [6, 4] + [1] * 7, "impossible shape"),
        ("tensors.0.shape", [6, 1000, 1000], "impossible shape"),
        ("tensors.0.shape", [6000, 4], "do not add up"),
        ("run", 0, "damaged"),
        ("run.settings.stages", [1, 2], "no list of stages"),
        ("run.settings.training data", None, "damaged"),
        ("run.progress.stage", 2, "stage that it lacks"),
        ("run.progress.stage", -1, "type or range"),
        ("run.progress.finished", True, "before its last stage"),
        ("run.progress.choices.0.micro_batch", 0, "empty pieces"),
        ("run.progress.choices.0.dense_gradients", [1], "type or range"),
        (f"{CURRENT}.batches", 9.0, "type or range"),
        (f"{CURRENT}.epochs", 10, "contradict"),
        (f"{CURRENT}.validations.best_at", 10, "contradict"),
        (f"{CURRENT}.validations.latest", {}, "without a loss"),
        (f"{CURRENT}.totals.monitored_weights", {"hid1:out<0": 0}, "without their weights"),
        (f"{CURRENT}.loss_scale", {"factor": 0.0}, "loss scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_impossible_claim_is_refused(path, value, words):
    file = io.BytesIO(forged(path, value))
    assert_refused_in_little_memory(lambda: layerwise.load(file), words)


def test_a_header_far_larger_than_its_compressed_file_is_not_unpacked():
    file = io.BytesIO(gzip.compress(sealed(VERSION, TEXT + b" " * 2**24, CHUNKS)))
    assert_refused_in_little_memory(lambda: layerwise.load(file), "gunzip it")


def test_a_header_beyond_the_end_is_not_allocated_even_without_the_checksum(path):
    size = (2**29).to_bytes(8, "little")
    path.write_bytes(container.opening(VERSION, 2**40, b"")[:-10] + size)
    with path.open("rb") as file:
        tracemalloc.start()
        with pytest.raises(EOFError):
            container.Reader(file).contents()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20


def test_a_history_that_packs_very_well_still_loads_from_gzip():
    net = regressor()
    net.history.append({"call": 1, "mine": "a" * 2 * limits.FREE_HEADER_BYTES})
    assert layerwise.load(io.BytesIO(gzip.compress(as_bytes(net), 9))).history == net.history


def test_a_file_is_written_up_to_the_limits_and_never_past_them(path):
    net = regressor()
    net.history.append({"text": '\\"[{' * 100_000 + "\\", "mine": nested(96)})
    for _ in range(limits.MAX_LOSSES - 1):
        net.add_loss("mae")
    net.save(path)
    net.history[0]["mine"] = nested(97)
    with pytest.raises(CheckpointError, match="nested too deeply"):
        net.save(path)
    net.history[0]["mine"] = nested(96)
    with pytest.raises(CheckpointError, match="1,001 losses"):
        net.add_loss("mae")
        net.save(path)
    net.set_loss("mse")
    assert net.history == regressor().load(path).history


def test_gzips_own_checksum_is_compared():
    packed = gzip.compress(as_bytes(regressor()))
    for content, words in (packed[:-1], "cut off"), (packed[:-8] + bytes(8), "damaged"):
        with pytest.raises(CheckpointError, match=words):
            layerwise.load(io.BytesIO(content))
