import functools

import pytest

from layerwise.backend.native import cpu
from layerwise.optim import kernels


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """The folder of a process that has compiled nothing yet. Calling ``restart`` begins another."""
    monkeypatch.setenv("LAYERWISE_CACHE_DIR", str(tmp_path / "cache"))
    restart(monkeypatch)
    return tmp_path / "cache"


def restart(monkeypatch):
    monkeypatch.setattr(kernels, "_native", functools.cache(kernels._native.__wrapped__))
    monkeypatch.setattr(kernels, "_warned_of", set())
    monkeypatch.setattr(cpu, "products", functools.cache(cpu.CpuProducts))
