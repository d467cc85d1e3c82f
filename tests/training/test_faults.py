"""The quick form of ``benchmarks.faults``."""

import pytest

from layerwise.checkpoint.contents import Saved
from layerwise.training.progress_file import ProgressFile

pytest.importorskip("resource")
from benchmarks.faults import ModuleRunner


def test_runs_that_are_killed_and_starved_at_random_end_bit_identical(processes, tmp_path):
    harness = ModuleRunner(processes, tmp_path)
    harness.kill(8)
    harness.starve(2)
    tally = harness.tally
    assert tally.failures == []
    assert {kill[2] for kill in tally.kills} == {"SIGKILL", "SIGTERM", "SIGINT"}
    assert tally.shortages == ["full disk", "file size limit"]


def forget_the_optimizers_state():
    restore = Saved.restore
    Saved.restore = lambda saved, stores: restore(
        saved, {name: store for name, store in stores.items() if not name.startswith("state/")}
    )


def start_over():
    ProgressFile.open = lambda file, stack: None


@pytest.mark.parametrize(
    ("defect", "words"),
    [(forget_the_optimizers_state, "weights differ"), (start_over, "did not go on")],
)
def test_the_harness_notices_a_broken_resume(defect, words, processes, tmp_path):
    harness = ModuleRunner(processes, tmp_path, prepare=defect)
    harness.starve(1)
    (failure,) = harness.tally.failures
    assert words in failure
