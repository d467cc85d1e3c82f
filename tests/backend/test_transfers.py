"""Pinned memory, with stand-ins for CUDA's streams and for a driver that refuses to pin."""

import contextlib
from unittest import mock

import pytest
import torch

from layerwise.backend import transfers
from layerwise.system import limits

from ..helpers import assert_same_weights, regression, regressor, weights

CUDA = torch.device("cuda", 0)


def refuse(*_):
    raise torch.AcceleratorError("CUDA error: out of memory")


def never_pinned(empty):
    return lambda *args, pin_memory=False, **rest: refuse() if pin_memory else empty(*args, **rest)


def trained_with_and_without_pinning(card):
    def trained():
        return weights(regressor(device="card").finetune(regression(), epochs=2, offload="cpu"))

    wanted, idle, plain = trained(), mock.Mock(), transfers.copier
    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (torch.cuda, "Stream", lambda device: idle),
            (torch.cuda, "current_stream", lambda device: idle),
            (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
            (torch.Tensor, "record_stream", lambda *_: None),
            (torch.Tensor, "pin_memory", refuse),
            (torch, "empty_like", never_pinned(torch.empty_like)),
            (
                transfers,
                "copier",
                lambda device: copier if device.type == "card" else plain(device),
            ),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        copier = transfers._CudaCopier(torch.device("card", 0))
        return trained(), wanted, idle.record_event.call_count


def test_offload_goes_through_pageable_memory_where_pinning_is_refused(on_card):
    found, wanted, copies = on_card(trained_with_and_without_pinning)
    assert copies
    assert_same_weights(found, wanted)


def test_so_do_batches(monkeypatch):
    monkeypatch.setattr(torch, "empty", never_pinned(torch.empty))
    assert transfers.staging((2, 3), torch.float32, CUDA).shape == (2, 3)


def planned(card, free_bytes):
    as_on_cuda = transfers.pinned_bytes
    with (
        mock.patch.object(transfers, "pinned_bytes", lambda _, size: as_on_cuda(CUDA, size)),
        mock.patch.object(limits, "free_bytes", lambda: free_bytes),
    ):
        net = regressor([1000, 1000], device="card", dtype="float32", memory_budget="12MB")
        (stage,) = net.plan("adam").stages
    tile = min(10**6, stage.layout.choices.tile_elements)
    return stage.pinned_bytes, stage.layout.placement.state, tile * 4


@pytest.mark.parametrize(("spare", "location"), [(2, "cpu"), (0.5, "disk")])
def test_the_plan_leaves_room_for_the_pinned_buffers(on_card, spare, location):
    pinned, _, tile_bytes = on_card(planned, 2**32)
    assert 5 * tile_bytes < pinned <= 20 * tile_bytes
    room = 8_008_000 + spare * pinned  # Adam's state, and then some.
    assert on_card(planned, int(room / 0.8))[:2] == (pinned, location)
