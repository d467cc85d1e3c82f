"""``Optimizer(blocks=...)`` trains a caller's model one block at a time."""

import copy
import gc
import io

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import layerwise
from layerwise import CheckpointError, ConfigurationError

from . import tiny_models
from .tiny_models import (
    BLOCKS,
    FAMILIES,
    OPTIONS,
    STACKS,
    STEPS,
    NewAdamWForEachBlock,
    assert_trained_as_by_torch,
    loop,
    loss_of,
    new_model,
    weights,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:::(?!layerwise)")


def with_blocks(model, **options):
    return layerwise.Optimizer(model, **BLOCKS | OPTIONS | options)


def trainable(model):
    return [name for name, param in model.named_parameters() if param.requires_grad]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_weights_are_those_of_a_new_adamw_for_each_block(name):
    model = copy.deepcopy(start := new_model(name))
    names = loop(model, with_blocks(model))
    assert sorted(names[: 3 * STEPS : STEPS]) == [f"{STACKS[name]}.{i}" for i in range(3)]
    assert_trained_as_by_torch(model, start, names)


@pytest.mark.parametrize("stop", [2, 3, 10])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_resumed_run_is_the_same_run(name, dtype, stop):
    whole, first = (new_model(name).to(dtype) for _ in range(2))
    names = loop(whole, with_blocks(whole, rng=5))
    loop(first, optimizer := with_blocks(first, rng=5), range(stop))
    second = copy.deepcopy(first)  # It is frozen but for one block, as the first is.
    (resumed := with_blocks(second)).load_state_dict(through_a_file(optimizer.state_dict()))
    assert loop(second, resumed, range(stop, len(names))) == names[stop:]
    torch.testing.assert_close(weights(second), weights(whole), rtol=0, atol=0)


def test_a_state_of_other_blocks_is_refused_and_changes_nothing():
    model, other = new_model("conv"), new_model("conv")
    loop(model, optimizer := with_blocks(model), range(1))
    for wrong in with_blocks(other, block_size=2), layerwise.Optimizer(other, "adamw"):
        with pytest.raises(CheckpointError, match="the same blocks"):
            optimizer.load_state_dict(wrong.state_dict())
    assert len(optimizer.state) == 4


def test_orders_and_sizes():
    def turns(**options):
        model = new_model("conv", 4, 12)
        return loop(model, with_blocks(model, block_steps=1, **options), range(12))

    pairs = [f"stack.{i} to stack.{i + 1}" for i in range(0, 12, 2)]
    assert turns(block_order="ascending") == 2 * pairs
    assert turns(block_order="descending", block_size=5)[:2] == [pairs[-1], "stack.5 to stack.9"]
    first, second = (found := turns())[:6], found[6:]
    assert set(first) == set(second) == set(pairs) and first != second
    assert turns() == found != turns(rng=1)


def test_blocks_may_be_modules_lists_or_patterns_and_some_parameters_always_train():
    model = new_model("conv")
    blocks = [model.stem, [model.stack[0], "stack.1."], "stack.2.co*"]
    optimizer = with_blocks(
        model, blocks=blocks, always=["head", "*.norm"], block_order="ascending"
    )
    found = []
    for turn in range(3):
        found.append({name.rpartition(".")[0] for name in trainable(model)})
        loop(model, optimizer, range(STEPS))
        assert {x["step"] for x in optimizer.state.values()} == {STEPS * (turn + 1)}
    always = {"head", *(f"stack.{i}.norm" for i in range(3))}
    own = [{"stem"}, {"stack.0.conv", "stack.1.conv"}, {"stack.2.conv"}]
    assert found == [each | always for each in own]


def test_auto_takes_an_encoder_and_a_decoder_but_not_a_small_head():
    model = nn.ModuleDict({"core": nn.Transformer(8, 2, 2, 1 + 1, 16, batch_first=True)})
    model["head"] = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 2))
    names = with_blocks(model).state_dict()["blocks"]["names"]
    assert names == [f"core.{x}coder.layers.{i}" for x in ("en", "de") for i in (0, 1)]


def test_what_the_caller_has_frozen_stays_fixed_and_close_restores_the_rest():
    model = new_model("conv")
    model.stack[0].requires_grad_(False)
    model.stack[1].norm.requires_grad_(False)
    before, wanted = weights(model), trainable(model)
    optimizer = with_blocks(model)
    optimizer = with_blocks(model)  # The first one ends after this one has begun.
    gc.collect()
    assert len(trainable(model)) in (2, 4)
    loop(model, optimizer)
    changed = {x.rpartition(".")[0] for x, y in weights(model).items() if not y.equal(before[x])}
    assert changed == {"stack.1.conv", "stack.2.conv", "stack.2.norm"}
    optimizer.close()
    assert trainable(model) == wanted
    assert checkpoint.CheckpointFunction.__name__ == "CheckpointFunction"


def test_groups_that_were_built_while_blocks_were_frozen_are_refused():
    model = new_model("conv")
    earlier = with_blocks(model)
    with pytest.raises(ConfigurationError, match=r"earlier Optimizer.*close\(\)"):
        with_blocks([param for param in model.parameters() if param.requires_grad])
    assert loop(model, earlier, range(1))


def tied(model, through_data):
    first, second = (block.conv for block in model.stack[:2])
    if through_data:
        second.weight.data = first.weight.data.transpose(0, 1)
    else:
        second.weight = first.weight
    return "auto"


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        (lambda x: [x.stack, x.stack[1]], "stack and stack.1 overlap.*one block"),
        (lambda x: tied(x, False), "share stack.0.conv.weight.*always="),
        (lambda x: tied(x, True), r"share stack.\d.conv.weight"),
        (lambda x: ["stak.0"], "matches no name"),
        (lambda x: [nn.Linear(1, 1)], "no part of the model"),
        (lambda x: [x.head.requires_grad_(False)], "names head.*Unfreeze"),
        (lambda x: x.requires_grad_(False) and "auto", "no block has a parameter"),
        (lambda x: "stack", "or a list"),
        (lambda x: delattr(x, "stack") or "auto", "no repeated stack.*list of its modules"),
        (lambda x: None, "need blocks="),
    ],
)
def test_bad_blocks_are_refused_with_the_remedy(blocks, words):
    model = new_model("conv")
    given, before = blocks(model), trainable(model)
    with pytest.raises(ConfigurationError, match=words):
        with_blocks(model, blocks=given)
    assert trainable(model) == before


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_checkpointing_trains_the_block_and_the_backward_pass_stops_there(name, is_reentrant, when):
    model = copy.deepcopy(start := new_model(name))
    optimizer = with_blocks(model, block_order="descending") if when == "after" else None
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    optimizer = optimizer or with_blocks(model, block_order="descending")
    runs = []
    for index, layer in enumerate(model.get_submodule(STACKS[name])):
        next(layer.children()).register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    loss_of(model, 0).backward()
    assert runs == [0, 1, 2, 2]
    optimizer.zero_grad()
    assert_trained_as_by_torch(model, start, loop(model, optimizer))


def test_the_callers_own_reentrant_checkpoint_trains_the_block(monkeypatch):
    def forward(self, x, plain=tiny_models.Residual.forward):
        return checkpoint.checkpoint(plain, self, x, use_reentrant=True)

    model = copy.deepcopy(start := new_model("conv"))
    with monkeypatch.context() as patch:
        patch.setattr(tiny_models.Residual, "forward", forward)
        names = loop(model, with_blocks(model))
    assert_trained_as_by_torch(model, start, names)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_at_a_change_of_block_is_within_one_unit_and_has_no_bias(dtype):
    model = nn.Sequential(*(nn.Linear(300, 300, bias=False, dtype=dtype) for _ in range(2)))
    unit = torch.finfo(dtype).eps
    weight = nn.init.constant_(model[0].weight, 1.5)
    options = {"blocks": "auto", "block_order": "ascending", "block_steps": 2, "block_warmup": 0}
    optimizer = layerwise.Optimizer(model, "sgd", lr=unit / 20, **options)
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
    assert weight.unique().tolist() == [1.5 - unit, 1.5]
    assert (1.5 - weight.double().mean().item()) / unit == pytest.approx(0.1, abs=0.004)
    assert not optimizer.state


def test_float16_trains_under_a_scaler_with_clipping_and_an_overflow_takes_no_turn():
    model = copy.deepcopy(start := new_model("llama").half().float()).half()
    optimizer, scaler = with_blocks(model), torch.amp.GradScaler("cpu", 2.0**24)
    names = []
    while len(names) < 2 * STEPS:
        block, scale = optimizer.block, scaler.get_scale()
        for part in 0, 1:
            scaler.scale(loss_of(model, 2 * len(names) + part)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), tiny_models.LIMIT)
        scaler.step(optimizer)
        scaler.update()
        names += [block] * (scaler.get_scale() == scale)
    assert scaler.get_scale() < 2.0**24 and names == [names[0]] * STEPS + [names[-1]] * STEPS
    twin = copy.deepcopy(start)
    loop(twin, NewAdamWForEachBlock(twin, names[::STEPS], **OPTIONS), range(len(names)))
    ours, theirs, before = (
        nn.utils.parameters_to_vector(x.parameters()) for x in (model, twin, start)
    )
    assert (ours - theirs).norm() < 0.05 * (theirs - before).norm()
    assert {param.dtype for param in model.parameters()} == {torch.float16}


def moved(model, before):
    return {name for name, x in weights(model).items() if not x.equal(before[name])}


def test_a_model_that_peft_has_frozen_since_stays_frozen():
    import peft

    optimizer = with_blocks(model := new_model("llama"))
    loop(model, optimizer, range(1))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    wanted = trainable(adapted)
    optimizer.close()
    assert trainable(adapted) == wanted == [x for x in wanted if "lora" in x] != []


def test_a_copy_of_the_model_has_the_callers_own_flags():
    (model := new_model("conv")).stem.requires_grad_(False)
    wanted, optimizer = trainable(model), with_blocks(model)
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert trainable(twin) == wanted
    assert {name[:7] for name in trainable(model)} == {optimizer.block}


def test_parameters_that_it_was_not_given_are_left_to_other_optimizers():
    both = nn.ModuleDict({"a": new_model("conv"), "b": new_model("conv"), "c": nn.Linear(1, 1)})
    both["teacher"] = new_model("conv", 256).requires_grad_(False)
    before, optimizers = weights(both), [with_blocks(both[x].parameters()) for x in "ab"]
    for step in range(3 * STEPS):
        (loss_of(both["a"], step) + loss_of(both["b"], step)).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert moved(both, before) == {x for x in before if x.startswith(("a.stack", "b.stack"))}
    assert both["c"].weight.requires_grad


def test_a_group_that_is_added_later_trains_beside_every_block():
    optimizer = with_blocks(model := new_model("conv"))
    optimizer.add_param_group({"params": model.head.requires_grad_().parameters()})
    loop(model, optimizer, range(STEPS))
    before = weights(model)
    loop(model, optimizer, range(1))
    assert "head.weight" in moved(model, before)


def test_a_block_that_the_pass_skips_is_named_and_the_others_train():
    model = new_model("conv")
    model.stack.forward = lambda x: model.stack[2](model.stack[0](x))
    before, optimizer = weights(model), with_blocks(model, block_order="ascending")
    with pytest.warns(layerwise.TrainingWarning, match="stack.1 got no gradient"):
        loop(model, optimizer, range(3 * STEPS))
    assert {name[:7] for name in moved(model, before)} == {"stack.0", "stack.2"}


def test_auto_finds_a_nested_stack_and_one_of_parametrized_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    nested = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoder(layer, 2), nn.Linear(8, 2))
    assert with_blocks(nested).state_dict()["blocks"]["names"] == ["1.layers.0", "1.layers.1"]
    normed = [nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)) for _ in range(2)]
    assert with_blocks(nn.Sequential(*normed)).state_dict()["blocks"]["names"] == ["0", "1"]
