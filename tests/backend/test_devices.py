"""Behaviour that matters only on a real GPU: torch's flags, and the wording of CUDA's errors."""

import itertools
from unittest import mock

import pytest
import torch

from layerwise import ConfigurationError
from layerwise.backend import devices, flags, modes

from ..helpers import assert_same_weights, ignore_advice, regression, regressor

CUDA, backends = torch.device("cuda", 0), torch.backends
ON_CUDA = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
ON_CPU = backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn
CALLERS = {
    "defaults": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "older flags": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "newer flags": lambda: setattr(backends, "fp32_precision", "tf32"),
    "one operator": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


def precisions(operators=ON_CUDA + ON_CPU):
    return [operator.fp32_precision for operator in operators]


def all_flags():
    flags = [*precisions(), backends.cudnn.deterministic, backends.cudnn.benchmark]
    for read in torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32:
        try:
            flags.append(read())
        except RuntimeError:
            flags.append("mixed")
    return flags


@pytest.fixture(autouse=True)
def default_flags():
    yield
    torch.set_float32_matmul_precision("highest")
    for operator in backends, *ON_CUDA, *ON_CPU:
        operator.fp32_precision = "none"
    backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize(("caller", "tf32"), list(itertools.product(CALLERS, [False, True])))
def test_tf32_is_off_unless_asked_for_and_the_callers_flags_come_back(caller, tf32):
    CALLERS[caller]()
    before = all_flags()
    with pytest.raises(KeyError), modes.computing(CUDA, with_gradients=True, tf32=tf32):
        assert precisions() == ["tf32" if tf32 else "ieee"] * 3 + ["ieee"] * 3
        assert backends.cudnn.allow_tf32 == backends.cuda.matmul.allow_tf32 == tf32
        assert backends.cudnn.deterministic
        raise KeyError
    assert all_flags() == before


def test_flags_stay_until_the_last_of_two_threads_is_done():
    before = all_flags()
    first, second = flags.overridden(tf32=True), flags.overridden(tf32=False)
    first.__enter__()
    with second:
        assert precisions(ON_CUDA) == ["ieee"] * 3
        first.__exit__(None, None, None)
        assert precisions(ON_CUDA) == ["ieee"] * 3
    assert all_flags() == before


@ignore_advice
@pytest.mark.parametrize(("precision", "in_training"), [("full", "ieee"), ("tf32", "tf32")])
def test_only_training_takes_tf32_and_the_cpu_keeps_its_bits(precision, in_training):
    seen = set()

    def loss(output, target):
        seen.add((output.requires_grad, *precisions([ON_CUDA[0], ON_CPU[0]])))
        return (output - target).square()

    expected = regressor(loss=loss).finetune(regression(), epochs=1)
    torch.set_float32_matmul_precision("medium")
    seen.clear()
    net = regressor(loss=loss).finetune(regression(), epochs=1, precision=precision)
    assert seen | {(True, "ieee", "ieee")} == {
        (True, in_training, "ieee"),
        (True, "ieee", "ieee"),  # The plan's trace.
        (False, "ieee", "ieee"),
    }
    assert_same_weights(net, expected)


@pytest.mark.parametrize(
    ("capability", "advice"),
    [
        ((3, 5), "newer card"),
        ((5, 2), "whl/cu126"),
        ((6, 1), "whl/cu126"),
        ((12, 0), "newer build"),
    ],
)
def test_a_card_without_code_is_told_which_build_to_install(capability, advice):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    with (
        mock.patch("torch.empty", return_value=mock.Mock(is_meta=False, device=CUDA)),
        mock.patch("torch.ones", side_effect=error),
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("torch.cuda.get_device_name", return_value="GTX"),
        mock.patch.object(devices, "_require_kernels", devices._require_kernels.__wrapped__),
        pytest.raises(ConfigurationError, match=f"no code for the GTX.*{advice}.*device='cpu'"),
    ):
        devices.resolve("cuda:0", torch.float32)


def test_a_build_without_cuda_is_named_as_the_cause():
    with (
        mock.patch("torch.empty", side_effect=AssertionError("not compiled with CUDA")),
        mock.patch("torch.backends.cuda.is_built", return_value=False),
        pytest.raises(ConfigurationError, match="install a build with CUDA"),
    ):
        devices.resolve("cuda:0", torch.float32)
