import gc
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from layerwise.training.progress_file import ProgressFile

from . import card_process
from .worker_pool import WorkerPool

# Tensors are tiny, and the cores go to pytest's workers. Child processes get the same count.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"


def pytest_configure(config):
    """A run starts with no compiled kernels. Its processes share those that it makes."""
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="layerwise-tests-")
        os.environ["LAYERWISE_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


def pytest_collection_finish():
    gc.freeze()  # Collections then pass over all that has been imported.


@pytest.fixture(scope="session")
def on_card():
    """Calls a function in a process of its own that has the simulated card and no collector."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=card_process.start) as pool:
        yield lambda function, *args: pool.submit(card_process.call, function, *args).result()


@pytest.fixture(scope="session")
def processes():
    """Starts new processes quickly, from a server that has imported the package."""
    has_server = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if has_server else "spawn")
    context.set_forkserver_preload(
        ["layerwise", "tests.conftest", "tests.helpers", "benchmarks.victim"]
    )
    return context


@pytest.fixture(scope="session")
def worker_pools(processes):
    """Two and three processes that have joined up as under torchrun, by their number."""
    with WorkerPool(processes, 2) as two, WorkerPool(processes, 3) as three:
        yield {2: two, 3: three}


@pytest.fixture
def casts(monkeypatch):
    """Makes the CPU cast to bfloat16 as a GPU does."""
    halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
    monkeypatch.setattr("layerwise.backend.modes.half_dtype", lambda name, _: halves.get(name))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "progress.pkl"


@pytest.fixture
def snapshots(monkeypatch, tmp_path):
    """A copy of every file that is saved: all the states in which a kill could leave a run."""
    copies, save = [], ProgressFile.save

    def save_and_copy(self, *state):
        is_saved = save(self, *state)
        copies.append(shutil.copy(tmp_path / "progress.pkl", tmp_path / f"{len(copies)}.pkl"))
        return is_saved

    monkeypatch.setattr(ProgressFile, "save", save_and_copy)
    yield copies


@pytest.fixture
def prices():
    """A smooth function in everyday units, as training rows and test rows."""
    random = np.random.default_rng(0)
    z = random.normal(size=(900, 4))
    x = z * [1e4, 3, 0.01, 50] + [5e4, 2000, 0, 0]
    y = 3e5 + 5e4 * (z[:, :1] + np.tanh(z[:, 1:2] * z[:, 2:3]) + random.normal(0, 0.1, (900, 1)))
    return (x[:600], y[:600]), (x[600:], y[600:])
