import warnings

import pytest
import torch
from torch import nn

import layerwise
from layerwise.backend import device_memory
from layerwise.backend.torch_internals import HAS_ONEDNN
from layerwise.network.modules import outlines
from layerwise.network.modules.outlines import outline, tensors_in
from layerwise.system import host

MIB = 2**20
aten = torch.ops.aten
IMAGES, FILTERS = torch.ones(3, 9, 8, 4).movedim(-1, 1), torch.ones(5, 4, 3, 2)
WINDOWS = [2, 1], [1, 0], [1, 1], False, [0, 0], 1
DELTAS = aten.convolution(IMAGES, FILTERS, None, *WINDOWS)
needs_onednn = pytest.mark.skipif(not HAS_ONEDNN, reason="this torch has no oneDNN")


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.add.Tensor, (IMAGES, torch.ones(8, dtype=torch.float64))),
        (aten.gt.Scalar, (torch.ones(7, 5).T, 0)),
        (aten.remainder.Tensor, (torch.arange(7), torch.arange(1, 8))),
        (aten.sum.dim_IntList, (torch.ones(3, 7, 5), [1], True)),
        (aten.bmm.default, (torch.ones(3, 7, 5), torch.ones(3, 5, 7))),
        (aten.cat.default, ([torch.ones(3, 7), torch.ones(3, 2)], 1)),
        (aten.convolution.default, (IMAGES, FILTERS, None, *WINDOWS)),
        (aten.convolution.default, (IMAGES.contiguous(), FILTERS, None, *WINDOWS)),
        (aten.convolution_backward.default, (DELTAS, IMAGES, FILTERS, [5], *WINDOWS, [True] * 3)),
    ],
)
def test_an_outline_has_the_shapes_layouts_and_dtypes_of_the_real_results(op, args):
    def described(results):
        return [(x.shape, x.dtype, x.is_contiguous()) for x in tensors_in([results])]

    assert described(outline(op, args, {})) == described(op(*args))


def test_planning_large_nets_computes_nothing_on_the_meta_device(monkeypatch):
    """That would import torch's compiler, which takes seconds and more than a small budget."""
    monkeypatch.delattr(outlines, "_on_meta")
    block = nn.TransformerEncoderLayer(32, 8, 64, batch_first=True)
    layerwise.Regressor([(256, 32), block, "pool", 1], device="cpu").plan()
    with pytest.raises(layerwise.MemoryBudgetError, match="needs at least"):
        layerwise.Regressor([2**26, 2**26, 1], device="cpu", memory_budget="1GiB").plan()


def test_a_net_too_large_to_trace_is_refused():
    table = {"form": "embedding", "size": 2**24, "vocabulary": 2**26}
    with pytest.raises(layerwise.MemoryBudgetError, match="Narrow the widest layer"):
        layerwise.Regressor([1, table, 1], device="cpu").plan()


def footprint(layers, dtype="float32", **options):
    return (
        layerwise.Regressor(layers, device="cpu", dtype=dtype).plan(**options).stages[-1].footprint
    )


@needs_onednn
def test_the_code_of_a_long_convolution_counts_for_each_number_of_rows():
    """With AVX2, oneDNN keeps 10.5 MiB for the gradient of 9 taps over 20,000 steps."""
    layers = [(20000, 1), {"form": "conv1", "size": 1, "filter_size": 9}, "pool", 1]
    even, uneven = (footprint(layers, batch_size=n, micro_batch=2).overhead for n in (4, 5))
    assert uneven - even > 10.5 * MIB


@needs_onednn
def test_a_convolution_with_channels_first_counts_whole_blocks_of_them():
    layers = [(2, 100, 100), nn.Conv2d(2, 2, 1), "pool", 1]
    assert footprint(layers, batch_size=32).activations > 32 * 2 * 8 * 100 * 100 * 4


def test_a_transposed_convolution_counts_its_windows():
    layers = [(1, 1000), nn.ConvTranspose1d(1, 4, 50), "pool", 1]
    assert footprint(layers, "float64", batch_size=32).activations > 32 * 1000 * 4 * 50 * 8


@pytest.mark.parametrize(("in_use", "is_trimmed"), [(0, False), (100 * MIB, True)])
def test_the_heap_is_trimmed_only_when_it_nears_the_budget(monkeypatch, in_use, is_trimmed):
    trims = []
    monkeypatch.setattr(device_memory.PeakMeter, "current_bytes", lambda self: in_use)
    monkeypatch.setattr(device_memory, "empty_cache", lambda device: None)
    monkeypatch.setattr(host, "release_freed_memory", lambda: trims.append(1))
    net = layerwise.Regressor([(1000, 2), 64, "pool", 1], device="cpu", memory_budget=100 * MIB)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", layerwise.TrainingWarning)
        net.finetune((torch.ones(32, 1000, 2), torch.ones(32, 1)), epochs=1, progress=False)
    assert bool(trims) == is_trimmed
