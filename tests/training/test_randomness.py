"""Every pass, stage, call and piece has random numbers of its own."""

import numpy as np
import torch

from ..helpers import ignore_advice, is_training, regression, regressor

pytestmark = ignore_advice


def test_every_epoch_stage_and_call_has_its_own_order_of_rows():
    orders = []
    net = regressor([6, 5, 4, 3], loss=lambda output, target: noting(output, target, orders))
    for _ in range(2):
        net.pretrain(regression(40), epochs=2, batch_size=0)
    assert len(orders) == len(set(orders)) == 8
    assert len({tuple(sorted(order)) for order in orders}) == 1


def noting(output, target, orders):
    if is_training(output):
        orders.append(tuple(target[:, 0].tolist()))
    return (output - target) ** 2


class Drawing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.draws = []

    def forward(self, x):
        draw = torch.rand(())
        if len(x) == 10 and self.training:
            self.draws.append(float(draw))
        return x + draw


def test_a_module_draws_anew_for_each_piece_of_a_batch():
    net = regressor([6, 5, module := Drawing(), 3])
    net.finetune(regression(40), epochs=1, batch_size=20, micro_batch=10)
    assert len(module.draws) == len(np.unique(module.draws)) == 4
