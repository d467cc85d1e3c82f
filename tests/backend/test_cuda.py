"""The CUDA path, as far as it can be tried without a card. ``test_gpu.py`` has the rest."""

import ctypes
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import layerwise
from layerwise.backend.native import cuda
from layerwise.backend.native.templates import BuildError, source
from layerwise.optim.formula import BY_UNIT, Adjustment, Formula
from layerwise.optim.kernels.native import native_macros
from layerwise.optim.rules import RULES
from layerwise.options.groups import OptimizerOptions

from ..helpers import assert_same_weights, randomized, regression, regressor, weights
from ..optim.test_kernels import ADJUSTED, LAYERS
from ..planning import cases
from .cuda_on_cpu import emulated

needs_cxx = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

DATA = regression(40, LAYERS[0])
OPTIONS = {"epochs": 2, "batch_size": 9, "learning_rate": 1e-3, "keep_best": False}


@pytest.fixture(scope="module")
def nvrtc():
    found = (path for entry in sys.path for path in Path(entry).glob("nvidia/*/lib/libnvrtc.so.12"))
    if (path := next(found, None)) is None:
        pytest.skip("needs NVRTC 12, from nvidia-cuda-nvrtc-cu12")
    ctypes.CDLL(str(path))  # As torch does on import.
    return cuda.load_nvrtc(12)


@pytest.mark.parametrize("architecture", [52, 61, 75, 86, 90])
def test_every_rule_compiles_with_nvrtc(nvrtc, architecture):
    for number, rule in enumerate(RULES, start=architecture):
        steps = frozenset([*Adjustment._fields, BY_UNIT] if number % 3 else [])
        dtype = torch.float32 if number % 2 else torch.float64
        macros = native_macros(Formula.of(rule, OptimizerOptions(momentum=0.5), steps), dtype)
        cubin = cuda.compile_cubin(nvrtc, source("cuda.cu", dtype, macros), f"sm_{architecture}")
        assert cubin.startswith(b"\x7fELF") and b"apply_rule" in cubin and b"sum_squares" in cubin


def test_a_card_that_nvrtc_does_not_know_is_named(nvrtc):
    with pytest.raises(BuildError, match=r"sm_11.*Install a build of PyTorch"):
        cuda.compile_cubin(nvrtc, "", "sm_11")


def adamw_source():
    formula = Formula.of("adamw", OptimizerOptions())
    return source("cuda.cu", torch.float32, native_macros(formula, torch.float32))


def test_compiling_leaves_the_signals_to_python(nvrtc):
    def action(number):
        """Return the handler and the flags in Linux's ``struct sigaction``."""
        ctypes.CDLL(None).sigaction(number, None, found := ctypes.create_string_buffer(256))
        return found.raw[:8], found.raw[136:140]

    numbers = signal.SIGINT, signal.SIGTERM
    for number in numbers:  # An earlier compilation could have changed the flags already.
        signal.signal(number, signal.getsignal(number))
    before = list(map(action, numbers))
    cuda.compile_cubin(nvrtc, adamw_source(), "sm_75")
    assert list(map(action, numbers)) == before


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_thread_loads_all_its_elements_before_it_stores_one(tmp_path):
    (tmp_path / "k.cu").write_text(adamw_source())
    command = "nvcc", "-w", "-arch=sm_75", "--fmad=false", "-ptx", "k.cu"
    subprocess.run(command, cwd=tmp_path, check=True)
    entries = (tmp_path / "k.ptx").read_text().split(".entry ")[1:]
    kernels = {entry.partition("(")[0]: entry for entry in entries}
    writable = re.compile(r"ld\.global\.(?!nc)")
    assert len(writable.findall(kernels["apply_rule"].partition("st.global")[0])) == 3 * 16
    assert not writable.search(kernels["sum_squares"])


def on(device, **options):
    return weights(randomized(regressor(LAYERS, device=device)).finetune(DATA, **OPTIONS | options))


def native_and_eager(card, options):
    with emulated() as driver:
        native = on("card", **options)
        launches = driver.launches
        return native, on("card", compile=False, **options), launches, driver.launches


@needs_cxx
@pytest.mark.parametrize(
    "options",
    [
        *({"algo": rule, "momentum": 0.5} for rule in RULES),
        *({"algo": "sgd", "learning_rate": 0.1} | each for each in ADJUSTED),
        {"batch_size": 0},
    ],
    ids=str,
)
def test_the_cuda_source_agrees_with_the_eager_rule(on_card, options):
    native, eager, launches, at_the_end = on_card(native_and_eager, options)
    assert at_the_end == launches > 4  # The trial makes four.
    assert_same_weights(native, eager, 1e-10)


def resident_and_offloaded(card):
    options = ADJUSTED[-1] | {"momentum": 0.9}
    with emulated(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(layerwise.backend.devices, "tile_elements", lambda device, rows: 2**14)
        return [
            [
                on("card", **each, **where)
                for where in ({}, {"offload": "cpu", "offload_weights": "disk"})
            ]
            for each in ({}, options)
        ]


@needs_cxx
def test_offload_changes_no_bit(on_card):
    for pair in on_card(resident_and_offloaded):
        assert_same_weights(*pair)


def planned_and_measured(card, seed):
    with emulated() as driver:
        kind, model, options, _ = cases.random_case(seed)
        kind(**model, device="card").plan(rows=1, **options)  # The trial is no part of a stage.
        card.reset_peak_memory_stats()
        return *cases.planned_and_measured(card, seed), driver.launches


@needs_cxx
@pytest.mark.parametrize("seed", range(6))
def test_the_plan_holds_for_the_native_kernel(on_card, seed):
    planned, measured, budget, launches = on_card(planned_and_measured, seed)
    assert measured <= planned <= min(budget, 1.15 * measured) and launches > 4


def falling_back(card, fault):
    def compile_cubin(nvrtc, text, architecture):
        if fault == "no library":
            raise OSError("libnvrtc.so.12: cannot open shared object file")
        return text.replace("#define UPDATE ", "#define UPDATE //").encode()

    with emulated(compile_cubin), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = on("card"), on("card", algo="adam"), on("card", compile=False)
    return found[::2], [str(x.message) for x in caught if "compiled" in str(x.message)]


@needs_cxx
@pytest.mark.parametrize(("fault", "said"), [("no library", "libnvrtc"), ("wrong", "wrong values")])
def test_a_kernel_that_is_missing_or_wrong_falls_back_with_one_warning(on_card, fault, said):
    pair, (warning,) = on_card(falling_back, fault)
    assert said in warning
    assert_same_weights(*pair)
