import shutil

import pytest

from layerwise.training.progress_file import ProgressFile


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
