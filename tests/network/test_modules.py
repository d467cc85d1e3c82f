"""A caller's modules as layers and heads."""

import contextlib
import copy
import gc
import io
import itertools
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import layerwise
from layerwise.system import limits

from ..helpers import (
    assert_same_weights,
    classifier,
    ignore_advice,
    learned,
    regression,
    regressor,
    weights,
)

pytestmark = ignore_advice

SGD = {"algo": "sgd", "learning_rate": 0.05, "momentum": 0.5, "keep_best": False, "epochs": 2}


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def transformer(dropout=0.0):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)


def gpt2_block():
    from transformers.models.gpt2.modeling_gpt2 import GPT2Block, GPT2Config

    config = GPT2Config(
        n_embd=8, n_head=2, resid_pdrop=0, attn_pdrop=0, attn_implementation="eager"
    )
    return GPT2Block(config, layer_idx=0)


def convolution(inputs, dropout=0.0):
    parts = nn.Conv2d(inputs, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*parts, nn.Dropout2d(dropout))


def normed(dropout=0.0):
    return nn.Sequential(
        nn.Linear(6, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(dropout)
    )


def tied_both_ways(self, x):
    return self.inner(x).tanh() @ self.inner.weight


def sometimes(self, x):
    return self.first(x) + (self.second(x) if len(x) < 8 else 0)


def counting(self, x):
    if self.training:
        self.calls = self.calls + 1
    return self.inner(x)


def assigning(self, x):
    if self.training:
        self.mean.data = 0.9 * self.mean.data + 0.1 * x.mean(dim=0).detach()
        self.gain.data = self.gain.data.clamp(max=0.99)
    return (x - self.mean) * self.gain


def centred_in_training(self, x):
    return x - x.mean(dim=0) if self.training else x


def with_frozen_part():
    module = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 5))
    module[0].requires_grad_(False)
    return module


# Each with the shape of a row of its input.
MODULES = {
    "transformer": (transformer, (5, 8)),
    "gpt-2": (gpt2_block, (5, 8)),
    "convolution": (lambda: convolution(2).to(memory_format=torch.channels_last), (2, 5, 5)),
    "batch norm": (normed, (6,)),
    "in place": (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 4)), (6,)),
    "weight used outside": (lambda: Function(tied_both_ways, inner=nn.Linear(6, 4)), (6,)),
    "a linear at times": (
        lambda: Function(sometimes, first=nn.Linear(6, 40), second=nn.Linear(6, 40)),
        (6,),
    ),
    "a buffer replaced": (
        lambda: Function(counting, inner=nn.Linear(6, 4), calls=nn.Buffer(torch.tensor(0))),
        (6,),
    ),
    "a scalar": (
        lambda: Function(lambda self, x: x * self.gain, gain=nn.Parameter(torch.tensor(2.0))),
        (6,),
    ),
    "data assigned": (
        lambda: Function(
            assigning, mean=nn.Buffer(torch.zeros(6)), gain=nn.Parameter(torch.ones(6))
        ),
        (6,),
    ),
    "frozen part": (with_frozen_part, (6,)),
    "lstm": (
        lambda: Function(lambda self, x: self.cell(x)[0], cell=nn.LSTM(3, 4, batch_first=True)),
        (5, 3),
    ),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)), (6,)),
    "row by row": (
        lambda: Function(
            lambda self, x: torch.stack([self.f(row) for row in x]), f=nn.Linear(6, 4)
        ),
        (6,),
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def data_for(shape, rows=22):
    draw = np.random.default_rng(0).normal
    return draw(size=(rows, *shape)), draw(size=(rows, 3))


def state(module):
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def trained_both_ways(name, device="cpu", **options):
    torch.manual_seed(0)
    make, shape = MODULES[name]
    module, (x, y) = make(), data_for(shape)
    plain = copy.deepcopy(module).double()
    net = regressor([shape, module, "flat", {"size": 3, "std": 0.3}], device=device)
    w, b = (torch.tensor(net.find("out", n).get_value(), requires_grad=True) for n in "wb")
    optimizer = torch.optim.SGD([*plain.parameters(), w, b], 0.05, momentum=0.5)
    for rows in [slice(0, 16), slice(16, 22)] * 2:
        optimizer.zero_grad(set_to_none=False)
        output = plain(torch.tensor(x[rows])).flatten(1) @ w + b
        nn.functional.mse_loss(output, torch.tensor(y[rows])).backward()
        optimizer.step()
    net.finetune((x, y), batch_size=16, shuffle=False, **SGD | options)
    expected = (plain.eval()(torch.tensor(x)).flatten(1) @ w + b).detach().numpy()
    return state(module) | {"y": net.predict(x)}, state(plain) | {"y": expected}


@pytest.mark.parametrize("options", [{}, {"recompute": True, "offload_weights": "disk"}], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_trained_in_place_as_by_a_plain_loop(name, options):
    assert_same_weights(*trained_both_ways(name, **options), 1e-12)


def on_the_card(card, name):
    return trained_both_ways(name, "card", offload="cpu", offload_weights="cpu")


@pytest.mark.parametrize(
    "name", ["transformer", "gpt-2", "convolution", "frozen part", "a buffer replaced"]
)
def test_and_so_on_a_card(on_card, name):
    assert_same_weights(*on_card(on_the_card, name), 1e-12)


def test_only_plain_linears_that_are_used_as_such_are_matrices():
    tied = Function(tied_both_ways, inner=nn.Linear(8, 4))
    net = regressor([(5, 8), transformer(), tied, 3])
    matrices = [param.name for param in net.params if param.is_matrix]
    assert matrices == ["hid1.linear1.weight", "hid1.linear2.weight", "out.w"]
    assert net.find("hid1", "linear1.weight").shape == (8, 16)


def test_a_weight_that_its_parent_multiplies_by_is_still_a_matrix():
    def by_hand(self, x):
        return nn.functional.linear(x, self.inner.weight, None)

    net = regressor([6, Function(by_hand, inner=nn.Linear(6, 4)), 3])
    assert net.find("hid1", "inner.weight").is_matrix


def test_gpt2s_layers_are_matrices_of_inputs_by_outputs():
    net = regressor([(5, 8), block := gpt2_block(), 3])
    matrices = [param.name for param in net.params if param.is_matrix]
    layers = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    assert matrices == [*(f"hid1.{layer}.weight" for layer in layers), "out.w"]
    param, values = net.find("hid1", "mlp.c_fc.weight"), np.arange(256.0).reshape(8, 32)
    param.set_value(values)
    assert param.shape == (8, 32)
    np.testing.assert_array_equal(param.get_value(), values)
    np.testing.assert_array_equal(block.mlp.c_fc.weight.detach(), values)


@pytest.mark.parametrize("algo", ["rmsprop", "whitened"])
def test_gpt2s_layer_learns_as_a_linear_does(algo):
    from transformers.pytorch_utils import Conv1D

    linear, conv = nn.Linear(6, 40), Conv1D(40, 6)
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    nets = [
        regressor([6, layer, 3]).finetune(regression(), algo=algo, epochs=2, keep_best=False)
        for layer in (linear, conv)
    ]
    assert_same_weights(*nets, 1e-10)


STACKS = {
    "transformer": ((5, 8), lambda: [transformer(0.2), transformer(0.2), "pool"]),
    "gpt-2": ((5, 8), lambda: [gpt2_block(), gpt2_block(), "pool"]),
    "convolution": ((2, 5, 5), lambda: [convolution(2, 0.2), convolution(4, 0.2), "flat"]),
}


@pytest.mark.filterwarnings("ignore:training was closed")
@pytest.mark.parametrize(
    "options",
    [{"algo": "layerwise"}, {"algo": "pretrain", "freeze": True}, {"algo": "local"}],
    ids=str,
)
@pytest.mark.parametrize("name", STACKS)
def test_blocks_with_their_own_dropout_train_as_stages_and_resume_exactly(name, options, path):
    shape, make = STACKS[name]
    data = data_for(shape, rows=17)  # The last batch has one row.
    options = options | {"epochs": 2, "batch_size": 8, "learning_rate": 0.01, "validate_every": 1}
    unbroken = regressor([shape, *(blocks := make()), 3])
    start = state(blocks[0]), state(blocks[1])
    unbroken.train(data, **options)
    torch.manual_seed(0)
    for _ in range(len(unbroken.history) + 1):  # After the first, each has other starting weights.
        net = regressor([shape, *(resumed := make()), 3])
        epochs = net.itertrain(data, save_progress=path, resume=True, **options)
        with contextlib.closing(epochs):
            list(itertools.islice(epochs, 1))
    assert learned(net) == learned(unbroken)
    assert len(net.history) == (2 if options["algo"] == "local" else 4)
    for before, block, again in zip(start, blocks, resumed, strict=False):
        assert_same_weights(state(again), state(block))
        assert all((before[key] != value).any() for key, value in state(block).items())


def test_a_modules_randomness_follows_rng_and_leaves_the_global_generators_alone():
    masks = []

    def noisy(self, x):
        masks.append((torch.rand(()).item(), random.random(), np.random.rand()))
        return self.inner(x)

    def drawn(rng):
        net = regressor([6, Function(noisy, inner=nn.Linear(6, 4)), 3], rng=rng)
        before = (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        )
        net.finetune(regression(), epochs=1, callback=lambda row: found.extend(masks[-8:-4]))
        assert before == (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        )

    found = []
    for rng in 1, 1, 2:
        drawn(rng)
    assert found[:4] == found[4:8]
    assert len({value for mask in found[4:] for value in mask}) == 24


def test_modes_are_set_for_each_pass_and_then_put_back():
    module = normed(dropout=0.5).eval()
    net = regressor([6, module, 3]).finetune(regression(), epochs=1, keep_best=False)
    assert module[1].num_batches_tracked == 4
    assert not any(part.training for part in module.modules())
    module.train()
    np.testing.assert_array_equal(net.predict(regression()[0]), net.predict(regression()[0]))
    assert module[1].num_batches_tracked == 4
    assert all(param.grad is None for param in module.parameters())


def test_the_best_weights_come_with_their_buffers():
    net = regressor([6, normed(), 3])
    net.finetune(regression(), regression(seed=1), learning_rate=0.3, epochs=8)
    losses = [row["valid"]["loss"] for row in net.history]
    assert min(losses) < losses[-1]
    assert net.evaluate(regression(seed=1))["loss"] == pytest.approx(min(losses), abs=1e-12)


def test_a_batch_that_is_tried_again_counts_once_in_the_buffers():
    calls = itertools.count()

    def loss(output, targets):
        if output.requires_grad and next(calls) == 2:
            raise torch.OutOfMemoryError
        return (output - targets) ** 2

    module = nn.Sequential(nn.Linear(6, 400), nn.BatchNorm1d(400))
    with pytest.warns(layerwise.TrainingWarning, match="ran out of memory"):
        regressor([6, module, 400, 3], loss=loss).finetune(regression(), epochs=1, keep_best=False)
    assert module[1].num_batches_tracked == 4


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (normed, "hid1 couples rows"),
        (lambda: Function(centred_in_training), "hid1 couples rows"),
        (lambda: nn.Sequential(nn.Dropout(0.1), Function(centred_in_training)), "couples rows"),
    ],
)
def test_such_a_batch_is_split_only_on_request_and_with_a_warning(make, words):
    net = regressor([6, make(), 64, 3])
    needed = net.plan(batch_size=20_000).peak_bytes
    with pytest.raises(layerwise.MemoryBudgetError, match=words):
        net.plan(batch_size=20_000, memory_budget=needed // 2)
    with pytest.warns(layerwise.TrainingWarning, match=words):
        net.finetune(regression(), epochs=1, micro_batch=10)


def test_other_modules_are_split_freely():
    data, module = data_for((5, 8)), transformer()
    whole, split = (
        regressor([(5, 8), copy.deepcopy(module), "pool", 3]).finetune(data, **SGD, **more)
        for more in ({}, {"micro_batch": 5})
    )
    assert_same_weights(split, whole, 1e-12)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (lambda: nn.LSTM(9, 4), "returns a tuple, not a single tensor"),
        (lambda: nn.Linear(8, 4), r"Linear, cannot take its input, \(rows, 9\)"),
        (lambda: Function(lambda self, x: x.sum()), "for each row"),
        (lambda: Function(lambda self, x: x.argmax(1)), "real numbers"),
        (lambda: nn.LazyLinear(4), "no values yet"),
        (lambda: {"module": nn.ReLU}, "needs a torch.nn.Module"),
        (lambda: "module", "needs a torch.nn.Module"),
    ],
)
def test_a_module_that_cannot_work_fails_when_built_and_nothing_is_changed(module, words):
    first = nn.Linear(6, 9)
    with pytest.raises(layerwise.ConfigurationError, match=f"hid2.*{words}"):
        regressor([6, first, module(), 3])
    assert first.weight.dtype == torch.float32


def test_sequences_of_any_length_and_ids():
    words = nn.Sequential(nn.Embedding(9, 8), transformer())
    ids = np.random.default_rng(0).integers(9, size=(40, 5))
    net = classifier([5, words, "pool", 2]).finetune(
        (ids, (ids == 3).any(axis=1)), epochs=15, learning_rate=3e-3
    )
    assert net.score(ids, (ids == 3).any(axis=1)) > 0.9
    with pytest.raises(layerwise.DataError, match="hold 9 in row 0"):
        net.predict(np.full((1, 5), 9))
    net = regressor([(None, 8), transformer(), 3])
    assert net.layers[1].output_shape == (None, 8)
    assert [net.predict(np.ones((2, n, 8))).shape for n in (1, 7)] == [(2, 1, 3), (2, 7, 3)]


def test_ids_of_any_length_need_no_last_axis(path):
    def make():
        return nn.Sequential(nn.Embedding(9, 8), transformer(), nn.Linear(8, 9)).double()

    ids, module = np.random.default_rng(0).integers(9, size=(12, 7)), make()
    net = classifier([(None,), module]).finetune((ids, ids), epochs=1, keep_best=False)
    net.save(path)
    want = module.eval()(short := torch.tensor(ids[:2, :3])).softmax(-1).detach()
    for each in net, layerwise.load(path, "cpu", modules={"out": make()}):
        np.testing.assert_allclose(each.predict_proba(ids[:2, :3]), want, atol=1e-12)
    np.testing.assert_allclose(net.to_torch()(short).detach(), want, atol=1e-12)
    assert net.plan(input_shape=(7,)).peak_bytes == net.plan(input_shape=(7, 1)).peak_bytes
    assert len(list(net.predict_sequence([1, 2], steps=3))) == 3
    with pytest.raises(layerwise.ConfigurationError, match=r"hid1.*as in \(None, 1\)"):
        regressor([(None,), 4, 1])


def test_a_plan_asks_for_the_length_that_it_cannot_guess():
    lengths = []

    def forward(self, x):
        lengths.append(x.shape[1])
        return x + self.positions[: x.shape[1]]

    net = regressor([(None, 8), Function(forward, positions=nn.Parameter(torch.ones(64, 8))), 3])
    with pytest.raises(layerwise.ConfigurationError, match="input_shape="):
        net.plan()
    assert max(lengths) <= 1024


def test_a_classifier_may_end_in_logits_or_in_probabilities():
    x, y = regression()
    linear = nn.Linear(6, 3)
    first, second = (
        classifier([6, nn.Sequential(copy.deepcopy(linear), *end)]).finetune(
            (x, y.argmax(1)), **SGD
        )
        for end in ([], [nn.Softmax(dim=1)])
    )
    np.testing.assert_allclose(first.predict_proba(x).sum(axis=1), 1)
    np.testing.assert_allclose(first.predict_proba(x), second.predict_proba(x), atol=1e-12)


def test_one_module_in_two_layers_shares_its_weights():
    block = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    twice, within = copy.deepcopy(block), nn.Sequential(block, block)
    regressor([6, twice, twice, 3]).finetune(regression(), **SGD)
    regressor([6, within, 3]).finetune(regression(), **SGD)
    assert_same_weights(state(twice), state(block), 1e-12)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close(precision, casts):
    data, module = data_for((5, 8)), transformer()
    full, half = (
        regressor([(5, 8), copy.deepcopy(module), "pool", 3], dtype="float32").finetune(
            data, **SGD, precision=each
        )
        for each in ("full", precision)
    )
    assert_same_weights(half, full, 0.01)
    assert (half.find("out", "w").get_value() != full.find("out", "w").get_value()).any()


def test_files_and_copies(tmp_path):
    module, x = normed(), regression()[0]
    net = regressor([6, {"module": module, "name": "block"}, 3]).finetune(
        regression(), epochs=2, learning_rate=0.01
    )
    net.save(path := tmp_path / "net.pkl")
    assert b"torch" not in path.read_bytes()
    fresh = normed()
    for twin in (
        layerwise.load(path, "cpu", modules={"block": fresh}),
        regressor([6, {"module": normed(), "name": "block"}, 3]).load(path),
        pickle.loads(pickle.dumps(net)).to("cpu"),
        copy.deepcopy(net),
    ):
        np.testing.assert_array_equal(twin.predict(x), net.predict(x))
    assert_same_weights(state(fresh), before := state(module))
    twin.finetune(regression(), epochs=1, keep_best=False)
    assert_same_weights(state(module), before)


def test_loading_names_the_module_that_is_missing_or_wrong():
    regressor([6, normed(), 3]).save(file := io.BytesIO())
    for load in pickle.load, layerwise.load:
        with pytest.raises(layerwise.CheckpointError, match=r"modules=\{'hid1': Sequential"):
            load(io.BytesIO(file.getvalue()))
    other = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9)).double()
    before = state(other)
    with pytest.raises(
        layerwise.CheckpointError, match=r"hid1 .* its 0.bias is \(9,\), and the file's is missing"
    ):
        layerwise.load(io.BytesIO(file.getvalue()), modules={"hid1": other})
    assert_same_weights(state(other), before)


def test_resuming_does_not_overwrite_a_module_that_was_trained_otherwise(path):
    regressor([6, normed(), 3]).finetune(regression(), epochs=1, save_progress=path)
    net = regressor([6, normed(), 3]).finetune(regression(seed=1), epochs=1, learning_rate=0.01)
    with pytest.raises(layerwise.CheckpointError, match="neither those that the run started from"):
        net.finetune(regression(), epochs=2, save_progress=path, resume=True)


def planned_and_measured(card, name, options):
    torch.manual_seed(0)
    shape, make = STACKS[name]
    net = regressor([shape, *make(), 3], device="card")
    planned = net.plan("layerwise", batch_size=200, **options).peak_bytes
    net.pretrain(data_for(shape, 400), batch_size=200, epochs=1, **options)
    return planned, card.max_memory_allocated()


@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("name", ["transformer", "convolution"])
def test_the_plan_covers_modules(on_card, name, options):
    planned, measured = on_card(planned_and_measured, name, options)
    assert measured <= planned <= 1.25 * measured  # Dropout's masks are larger on the CPU.


def test_a_large_input_is_planned_without_its_memory():
    grown, before = [], limits.anonymous_bytes()
    watch = Function(lambda self, x: grown.append(limits.anonymous_bytes() - before) or x)
    net = regressor(
        [(3, 2048, 2048), nn.Conv2d(3, 32, 3), watch, nn.AdaptiveAvgPool2d(1), "flat", 3]
    )
    with pytest.raises(layerwise.MemoryBudgetError) as caught:
        net.plan(memory_budget="1GiB")
    assert caught.value.needed_bytes > 2**30 > 4 * max(grown)


def test_the_default_head_pools_a_large_image_by_its_channels():
    net = classifier([(1, 300, 300), nn.Conv2d(1, 24, 1), nn.Conv2d(24, 2, 300), "flat", 10])
    assert net.plan("layerwise", batch_size=1).stages[0].footprint.head == (24 + 1) * 10 * 8


def test_a_head_of_the_callers_is_seeded_trained_and_freed():
    made, shapes = [], set()

    def head(input_shape, output_size):
        shapes.add((input_shape, output_size))
        module = nn.Sequential(
            nn.Linear(*input_shape, 5), nn.BatchNorm1d(5), nn.Linear(5, output_size)
        )
        made.append(weakref.ref(module[0].weight))
        return module

    x, y = regression()
    options = {"epochs": 3, "learning_rate": 0.01, "head": head}
    gc.disable()
    try:
        first, second = (classifier().pretrain((x, y.argmax(1)), **options) for _ in range(2))
        assert not any(reference() is not None for reference in made)
    finally:
        gc.enable()
    assert shapes == {((9,), 3), ((8,), 3)}
    assert_same_weights(first, second)
    assert list(weights(first)) == list(weights(classifier()))
    assert first.history[2]["train"]["acc"] > 0.7


def test_a_run_resumes_inside_a_stage_with_the_callers_head(path):
    options = {
        "algo": "layerwise",
        "epochs": 2,
        "head": lambda shape, size: nn.Linear(*shape, size),
    }
    unbroken, net = regressor(), regressor()
    unbroken.train(regression(), **options)
    with pytest.raises(ZeroDivisionError):
        net.train(regression(), callback=lambda row: 1 / 0, save_progress=path, **options)
    net.train(regression(), save_progress=path, resume=True, **options)
    assert_same_weights(net, unbroken)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (lambda shape, size: nn.Linear(*shape, size + 1), r"head, on hid1: it gives \(rows, 4\)"),
        (lambda shape, size: nn.Linear(2, size), "head, on hid1: .* cannot take"),
        (lambda shape, size: None, "must return a torch.nn.Module"),
        (nn.Linear(9, 3), "to a new module"),
    ],
)
def test_a_head_that_cannot_work_fails_before_training(head, words):
    with pytest.raises(layerwise.ConfigurationError, match=words):
        regressor().pretrain(regression(), head=head, schedule=lambda updates: 1 / 0)


def test_a_frozen_backbone_in_evaluation_mode_stays_as_it_is():
    backbone = normed(dropout=0.5).double().eval().requires_grad_(False)
    before = state(backbone)
    regressor([6, nn.Sequential(backbone, nn.Linear(9, 4)), 3]).finetune(
        regression(), micro_batch=5, **SGD
    )
    assert_same_weights(state(backbone), before)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.append(nn.Tanh()),
        lambda module: module.load_state_dict(module.state_dict(), assign=True),
        lambda module: module.requires_grad_(False),
    ],
)
def test_a_module_that_has_changed_since_is_refused(change):
    net = regressor([6, module := normed(), 3])
    change(module)
    with pytest.raises(layerwise.ConfigurationError, match=r"hid1, .* since the model was built"):
        net.finetune(regression())


def test_what_would_go_wrong_silently_is_named():
    gain = nn.Parameter(torch.ones(6))
    with pytest.raises(layerwise.ConfigurationError, match="through a list"):
        regressor([6, Function(lambda self, x: x * self.listed[0], gain=gain, listed=[gain]), 3])
    net = regressor([6, module := normed(), 3])
    module.register_buffer("late", torch.ones(1))
    with pytest.warns(layerwise.TrainingWarning, match="will lack late"):
        net.save(io.BytesIO())
    inner = nn.Linear(1100, 1100)
    wide = Function(lambda self, x: self.inner(centred_in_training(self, x)), inner=inner)
    assert regressor([1100, wide, 3]).layers[1].obstacle_to_splitting == "couples rows"


def test_rows_that_are_too_large_to_compute_are_tried_shorter_or_never_split():
    size = 2**18 + 8
    modules = Function(centred_in_training), nn.Tanh(), nn.Linear(size, 2)
    found = [regressor([size, module]).layers[1].obstacle_to_splitting for module in modules]
    assert found == ["couples rows", None, "may couple rows, which are too large to try"]


def over_time(cell):
    return Function(lambda self, x: self.cell(x)[0], cell=cell)


MIXING = {
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16), (5, 8)),
    "attention on long rows": (lambda: nn.TransformerEncoderLayer(8, 2, 16), (2**16, 8)),
    "an lstm, which only looks back": (lambda: over_time(nn.LSTM(8, 4)), (5, 8)),
    "a gru without time": (lambda: over_time(nn.GRU(8, 4, batch_first=True)), (8,)),
    "positions": (lambda: Function(lambda self, x: x + torch.arange(len(x))[:, None]), (8,)),
    "no running averages": (lambda: nn.BatchNorm1d(8, track_running_stats=False), (8,)),
    "beside noise": (lambda: Function(lambda self, x: x.cumsum(0) + torch.rand_like(x)), (8,)),
    "a branch that starts at zero": (
        lambda: Function(
            lambda self, x: x + self.gain * x.cumsum(0), gain=nn.Parameter(torch.zeros(()))
        ),
        (8,),
    ),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_module_whose_predictions_depend_on_other_rows_is_refused(name):
    make, shape = MIXING[name]
    with pytest.raises(layerwise.ConfigurationError, match=r"hid1.*mixes.*batch_first=True"):
        regressor([shape, make(), 3])


def test_a_module_may_put_time_first_itself():
    block = nn.TransformerEncoderLayer(8, 2, 16)
    module = Function(lambda self, x: self.block(x.swapaxes(0, 1)).swapaxes(0, 1), block=block)
    assert regressor([(5, 8), module, 3]).layers[1].output_shape == (5, 8)
