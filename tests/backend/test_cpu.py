import ctypes
import ctypes.util
import functools
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import layerwise
from layerwise.backend import devices
from layerwise.backend.native import compiler, cpu
from layerwise.backend.native.templates import Operands, source
from layerwise.optim import kernels
from layerwise.optim.formula import Formula
from layerwise.options.groups import OptimizerOptions

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    needs_compiler,
    randomized,
    regression,
    weights,
)

pytestmark = [needs_compiler, ignore_advice]

needs_pairs = pytest.mark.skipif(not cpu.pairs_are_faster(), reason="needs AMD's AVX-512 BF16")
HARNESS = Path(__file__).with_name("harness.c").read_text()
WIDE = [401, 367, (419, "tanh"), 3]


def run_harness(folder, dtype, command, runner=(), pairs=0):
    (folder / "all.c").write_text(source("cpu.c", dtype, {"PAIRS": pairs}) + HARNESS)
    subprocess.run([*command, "all.c", "-o", "all"], cwd=folder, check=True)
    subprocess.run([*runner, folder / "all"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_vectors_of_every_size_give_exact_sums_and_stay_in_bounds(tmp_path, vector_bytes, dtype):
    flags = ["-O1", f"-DVECTOR_BYTES={vector_bytes}", "-w"]
    sanitizes = platform.system() == "Linux" and shutil.which("gcc")
    run_harness(
        tmp_path, dtype, ["gcc", "-fsanitize=address", *flags] if sanitizes else ["cc", *flags]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_neon_gives_exact_sums(tmp_path, dtype):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs a cross compiler for aarch64, and qemu-user")
    command = ["aarch64-linux-gnu-gcc", "-static", *cpu.TEMPLATE_FLAGS]
    run_harness(tmp_path, dtype, command, ["qemu-aarch64"])


@needs_pairs
def test_pairs_of_bfloat16_give_exact_sums_and_stay_in_bounds(tmp_path):
    flags = ["-O1", "-w", "-fsanitize=address", *compiler._VECTOR_FLAGS["AVX512"]]
    run_harness(tmp_path, torch.float32, ["cc", *flags], pairs=1)


@needs_pairs
@pytest.mark.parametrize("transposed", [False, True])
def test_rounding_products_round_their_operands_as_torch_does(transposed):
    generator = torch.Generator().manual_seed(0)
    x, weights = (torch.randn(rows, 601, generator=generator) for rows in (70, 601))
    found = cpu.products(torch.float32, rounds=True).multiply(x, weights, transposed, None)
    x, weights = x.bfloat16().double(), weights.bfloat16().double()
    expected = x @ (weights if transposed else weights.T)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2e-4)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
def test_the_template_compiles_to_avx512():
    command = [
        "cc",
        *cpu.TEMPLATE_FLAGS,
        *compiler._VECTOR_FLAGS["AVX512"],
        "-S",
        "-xc",
        "-o-",
        "-",
    ]
    text = source("cpu.c", torch.float32, {"PAIRS": 0}, "cpu_lstm.c")
    assembly = subprocess.run(
        command, input=text, capture_output=True, text=True, check=True
    ).stdout
    assert any("vfmadd" in line and "zmm" in line for line in assembly.splitlines())


def trained(threads, **options):
    before, net = torch.get_num_threads(), randomized(layerwise.Regressor(WIDE, device="cpu"))
    torch.set_num_threads(threads)
    try:
        return net.finetune(regression(70, WIDE[0]), epochs=1, keep_best=False, **options)
    finally:
        torch.set_num_threads(before)


def products_on(threads, products):
    generator, before = torch.Generator().manual_seed(0), torch.get_num_threads()
    x, weights = (torch.randn(rows, 700, generator=generator) for rows in (19, 700))
    kernel = kernels.choose(Formula.of("sgd", OptimizerOptions()), torch.float32, devices.HOST)
    torch.set_num_threads(threads)
    try:
        results = [products.multiply(x, weights, transposed, None) for transposed in (False, True)]
        kernel._rule.bind(Operands(x, x, [weights]))([1.0] * kernel.formula.scalar_count)
    finally:
        torch.set_num_threads(before)
    return torch.cat([*results, weights])


@pytest.mark.parametrize("threads", [2, 7])
def test_the_number_of_threads_changes_no_bit(threads):
    products = cpu.products(torch.float32)
    assert any(cpu._openmp_entries())
    assert torch.equal(products_on(threads, products), products_on(1, products))


def run_on_llvm_threads(name):
    products, runtime = cpu.products(torch.float32), ctypes.CDLL(name)
    expected = products_on(1, products)
    products.library.set_runtime(
        None, ctypes.cast(getattr(runtime, "__kmpc_fork_call"), ctypes.c_void_p)
    )
    runtime.omp_set_num_threads(3)
    assert torch.equal(products_on(3, products), expected)


def test_llvms_runtime_serves_as_well(processes):
    if platform.system() != "Linux" or not (name := ctypes.util.find_library("omp")):
        pytest.skip("needs LLVM's libomp")
    process = processes.Process(target=run_on_llvm_threads, args=(name,))
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("options", [{}, {"max_global_norm": 0.1, "hidden_dropout": 0.1}], ids=str)
def test_training_with_native_products_agrees_with_blas(monkeypatch, options):
    def noting(self, x, weights, transposed, bias):
        ways.add(transposed)
        return multiply(self, x, weights, transposed, bias)

    options |= {"algo": "sgd", "learning_rate": 0.01}
    native, ways, multiply = trained(2, **options), set(), cpu.CpuProducts.multiply
    monkeypatch.setattr(cpu.CpuProducts, "multiply", noting)
    assert_same_weights(native, trained(1, compile=False, **options), 1e-6)
    assert not ways
    trained(1, **options)
    assert ways == {False, True}


def trained_on_large_batches(batch_size=600, **options):
    net = randomized(layerwise.Regressor([500, 1300, (400, "tanh"), 3], device="cpu"))
    options = {"algo": "sgd", "learning_rate": 0.003, "epochs": 1, "keep_best": False} | options
    return net.finetune(regression(1200, 500), batch_size=batch_size, **options)


@pytest.mark.parametrize("algo", ["sgd", "whitened"])
@pytest.mark.parametrize("batch_size", [150, 300, 600])
def test_large_batches_agree_with_blas_and_with_a_split_and_offload_changes_no_bit(
    algo, batch_size
):
    run = functools.partial(trained_on_large_batches, batch_size, algo=algo)
    assert_same_weights(whole := run(), run(compile=False), 1e-5)
    assert_same_weights(whole, run(micro_batch=70), 1e-5)
    assert_same_weights(whole, run(offload="disk", offload_weights="disk"), 0)


@pytest.mark.parametrize("route", [pytest.param("pairs", marks=needs_pairs), "amx"])
def test_bfloat16_follows_float32_however_it_is_split_placed_or_resumed(route, monkeypatch, path):
    monkeypatch.setattr(cpu, "_HAS_AMX", route == "amx")
    monkeypatch.setattr(kernels, "_native", functools.cache(kernels._native.__wrapped__))
    run = functools.partial(trained_on_large_batches, 300, precision="bf16", epochs=2)
    half, full = run(), run(precision="full")
    assert_same_weights(half, full, 2e-4)
    assert not (weights(half)["hid2.w"] == weights(full)["hid2.w"]).all()
    assert_same_weights(half, run(micro_batch=150), 2e-5)
    assert_same_weights(half, run(offload="disk", offload_weights="disk"), 0)
    run(epochs=1, save_progress=path)
    assert_same_weights(half, run(save_progress=path, resume=True), 0)


def test_bfloat16_is_float32_where_the_cpu_would_gain_nothing(monkeypatch):
    monkeypatch.setattr(cpu, "_HAS_AMX", False)
    monkeypatch.setattr(cpu, "pairs_are_faster", lambda: False)
    monkeypatch.setattr(kernels, "_native", functools.cache(kernels._native.__wrapped__))
    assert_same_weights(trained(2, precision="bf16"), trained(2), 0)


def test_tensors_that_keep_their_values_as_flags_are_spelled_out():
    products, weights = cpu.products(torch.float32), torch.ones(40, 40)
    zeros, negated = torch._efficientzerotensor(5, 40), torch._neg_view(torch.ones(5, 40))
    assert not products.multiply(zeros, weights, True, None).any()
    assert (products.multiply(negated, weights, True, None) == -40).all()


def test_operands_that_do_not_fit_never_reach_c():
    products, x = cpu.products(torch.float32), torch.ones(5, 40)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.multiply(x, torch.ones(40, 41), False, None)
    for state in torch.ones(40, 39), torch.ones(40, 40).double(), torch.ones(40, 80)[:, ::2]:
        with pytest.raises(ValueError, match="does not fit"):
            Operands(x, x, [torch.ones(40, 40), state]).sizes()
