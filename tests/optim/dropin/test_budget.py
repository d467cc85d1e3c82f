"""``Optimizer(memory_budget=...)`` on the simulated card, and on the CPU."""

import copy
import gc
import io
import sys

import pytest
import torch
from torch import nn

import layerwise
from layerwise import ConfigurationError, MemoryBudgetError, TrainingWarning
from layerwise.optim.dropin.streamed import StreamedStore
from layerwise.storage.store import Store
from layerwise.system import limits

from .test_blocks import through_a_file, with_blocks
from .tiny_models import (
    BLOCKS,
    FAMILIES,
    OPTIONS,
    STEPS,
    assert_trained_as_by_torch,
    least_budget,
    loop,
    loss_of,
    new_model,
    weights,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:::(?!layerwise)")


def tight(model, factor=1, device="card", **options):
    budget = int(factor * least_budget(model, device=device, **BLOCKS | options))
    return with_blocks(model, memory_budget=budget, device=device, **options)


def trains_and_resumes(card, name, factor):
    model = copy.deepcopy(start := new_model(name, 128, 4))
    optimizer = tight(model, factor)
    assert all(param.device.type == "card" for param in model.to("card").parameters())
    names = loop(model, optimizer, range(4))
    assert card.max_memory_allocated() <= optimizer.plan().budget
    saved = through_a_file([weights(model), optimizer.state_dict()])
    optimizer.close()
    resumed = tight(model := new_model(name, 128, 4), factor)
    model.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    assert_trained_as_by_torch(model, start, names + loop(model, resumed, range(4, 15)))


@pytest.mark.parametrize("factor", [1, 1.6, 10])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_budget_is_kept_and_changes_no_result(on_card, name, factor):
    on_card(trains_and_resumes, name, factor)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_budget_on_the_cpu_changes_no_result(name):
    model = copy.deepcopy(start := new_model(name, 128))
    optimizer = tight(model, device="cpu")
    assert ("fixed weights", "disk") in [row[:2] for row in optimizer.plan().rows if row[2]]
    assert_trained_as_by_torch(model, start, loop(model, optimizer))


def held_after_each_block(card, has_budget, dtype):
    model, held = new_model("llama", 128, 4).to(dtype), []
    optimizer = tight(model) if has_budget else with_blocks(model, device="card")
    start, calls = card.memory_allocated(), card.empty_cache_calls
    for _ in range(5):
        loop(model, optimizer, range(STEPS - 1))
        assert card.memory_allocated() > start or optimizer.plan().offload != "device"
        (loss := loss_of(model, 0)).backward()  # A caller holds on to its last loss.
        optimizer.step()
        held.append(card.memory_allocated() - loss.nbytes)
    assert held == [start] * 5 and card.empty_cache_calls == calls + 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_budget", [False, True])
def test_nothing_of_a_block_stays_on_the_card(on_card, has_budget, dtype):
    on_card(held_after_each_block, has_budget, dtype)


def copies_back(card):
    model, copied, move = new_model("llama", 128, 4), [], Store.move
    optimizer = tight(model, 1.2, block_order="ascending")

    def noted(store, place):
        copied.extend([store] * (store.device.type == "card" and place.device.type == "cpu"))
        move(store, place)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StreamedStore, "move", noted)
        loop(model, optimizer, range(2 * STEPS))
    trained = [x.store for x in model.model.layers[:2].parameters() if x.ndim > 1]
    assert copied and set(copied) <= set(trained)


def test_only_trained_weights_are_copied_back(on_card):
    on_card(copies_back)


def without_blocks(card, kind, factor, dtype):
    import peft

    start = new_model("llama", 128, 6).to(dtype)
    if kind == "lora":
        start = peft.get_peft_model(start, peft.LoraConfig(r=2, target_modules="all-linear"))
    model, options = copy.deepcopy(start), {"algo": "adamw", "device": "card", **OPTIONS}
    budget = int(factor * least_budget(model, **options))
    loop(model, layerwise.Optimizer(model, memory_budget=budget, **options), range(3))
    assert card.max_memory_allocated() <= budget
    loop(start, layerwise.Optimizer(start, **options), range(3))
    assert factor > 1 or card.max_memory_allocated() > 1.5 * budget
    tolerance = 2e-5 if dtype == torch.float32 else 5e-3
    torch.testing.assert_close(weights(model), weights(start), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "factor"), [("lora", 1.5), ("all", 1), ("all", 3)])
def test_a_budget_serves_lora_and_a_model_that_trains_whole(on_card, kind, factor, dtype):
    on_card(without_blocks, kind, factor, dtype)


def large_batch(card):
    model = copy.deepcopy(start := new_model("llama", 128, 16))
    optimizer = with_blocks(
        model, memory_budget="14MB", device="card", block_size=1, block_order="ascending"
    )
    names = loop(model, optimizer, range(STEPS), rows=12)
    assert optimizer.plan().peak_bytes > 10e6 and card.max_memory_allocated() <= 14e6
    assert_trained_as_by_torch(model, start, names, rows=12)
    with pytest.warns(TrainingWarning, match="activations do not fit.*checkpointing"):
        loop(model, optimizer, range(1), rows=40)


def test_weights_make_way_for_activations_that_the_plan_could_not_know(on_card):
    on_card(large_batch)


def stays(card):
    model = new_model("gpt2", 32, 3)
    model.resize_token_embeddings(100_000)
    loop(model, optimizer := with_blocks(model, memory_budget="60MB", device="card"), rows=1)
    assert card.memory_allocated() == sum(x.nbytes for x in model.parameters())
    assert optimizer._stages.place_for.memory.offload == "device"


def test_weights_that_fit_stay_on_the_card(on_card):
    on_card(stays)


def saves(card, folder):
    import transformers

    model = new_model("gpt2", 128)
    loop(model, optimizer := tight(model), range(STEPS + 1))
    model.save_pretrained(folder)
    assert card.max_memory_allocated() <= optimizer.plan().budget
    wanted, loss = weights(model), loss_of(model, 0).item()
    torch.save(model.transformer.wte.weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).equal(wanted["lm_head.weight"])
    optimizer.close()
    with torch.inference_mode():
        assert loss_of(model, 0).item() == pytest.approx(loss, rel=1e-5)
    ids = torch.ones(1, 2, dtype=torch.long)
    text = model.generate(ids.to(model.device), max_new_tokens=3).tolist()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for each in loaded, copy.deepcopy(model), model.cpu():
        assert each.lm_head.weight is each.transformer.wte.weight
        torch.testing.assert_close(weights(each), wanted, rtol=0, atol=0)
        assert each.generate(ids.to(each.device), max_new_tokens=3).tolist() == text
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


def test_an_offloaded_model_saves_copies_and_generates_with_its_ties(on_card, tmp_path):
    on_card(saves, tmp_path)


def changes(card, factor):
    model = new_model("conv", 128)
    twin, optimizer = copy.deepcopy(model), tight(model, factor)
    for each in model, twin:
        first, second, third = (block.conv.weight for block in each.stack)
        with torch.no_grad():
            first[1:3, ::2].mul_(2)
            first.data += second.flip(0)
            second.data = third.data * 3
            torch.add(first, second, out=third)
            each.head.weight.t()[4] = 7
            each.stem.weight.data = each.stem.weight.data.double().float()
    optimizer._stages._residence.make_room(2**40)
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="clone"):
        torch.zeros(1, device="card").data = model.head.weight
    model.head.weight.data = model.head.weight.data.double()
    assert type(model.head.weight) is nn.Parameter
    assert model.head.weight.cpu().equal(twin.head.weight.double())


@pytest.mark.parametrize("factor", [1, 10])
def test_the_callers_changes_to_a_weight_last_wherever_it_lives(on_card, factor):
    on_card(changes, factor)


def test_a_budget_that_is_too_small_names_the_least_and_changes_nothing():
    model = new_model("conv")
    least = least_budget(model, device="cpu", **BLOCKS)
    with pytest.raises(MemoryBudgetError, match=f"one block needs at least .*{least:,} bytes"):
        with_blocks(model, memory_budget=least - 1, device="cpu")
    assert all(param.requires_grad for param in model.parameters())


def plans_seven_billion(card):
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
    optimizer = layerwise.Optimizer(model, blocks="auto", memory_budget="4GB", device="card")
    plan = optimizer.plan()
    assert plan.state_bytes == 10 * 202_383_360 and plan.peak_bytes <= 3e9
    stored = sum(size for what, _, size in plan.rows if "weights" in what or "vectors" in what)
    assert stored == pytest.approx(2 * 6_738_415_616, abs=1000)
    assert "for activations" in str(plan) and not card.max_memory_allocated()
    with pytest.raises(ConfigurationError, match="planned but not trained"):
        optimizer.step()


def test_a_model_is_planned_without_its_weights(on_card):
    on_card(plans_seven_billion)


def growth_over_a_round(folder, budget):
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="meta") for _ in range(6)))
    model.load_state_dict(torch.load(folder / "weights.pt", mmap=True), assign=True)
    optimizer = layerwise.Optimizer(
        model, blocks="auto", block_steps=1, memory_budget=budget, device="cpu"
    )
    sizes = []
    for _ in range(6):
        model(torch.ones(1, 2048)).sum().backward()
        optimizer.step()
        gc.collect()
        sizes.append(limits.anonymous_bytes())
    return sizes[-1] - sizes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which memory a file backs")
@pytest.mark.parametrize("budget", [None, "200MB"])
def test_trained_blocks_of_a_mapped_model_do_not_pile_up_in_memory(processes, tmp_path, budget):
    saved = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))).state_dict()
    torch.save(saved, tmp_path / "weights.pt")
    with processes.Pool(1) as pool:
        assert pool.apply(growth_over_a_round, (tmp_path, budget)) < 2**23
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), saved, rtol=0, atol=0)


def attends(card):
    layers = (nn.TransformerEncoderLayer(256, 4, 512, batch_first=True) for _ in range(6))
    model = nn.Sequential(*layers)
    optimizer = with_blocks(model, memory_budget="32MB", block_order="descending", device="card")
    model(torch.randn(2, 128, 256).to("card")).square().mean().backward()
    optimizer.step()
    assert card.max_memory_allocated() <= 32e6


def swaps_data(card):
    optimizer = tight(model := new_model("conv", 128))
    before, kept = weights(model), [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = torch.zeros_like(param)
    assert not any(x.any() for x in weights(model).values())
    for param, values in zip(model.parameters(), kept, strict=True):
        param.data = values
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    model.cpu().to("card")
    with pytest.warns(TrainingWarning, match="no longer holds"):
        loop(model, optimizer, range(1))


def keeps_recurrent_layers(card):
    model = new_model("conv", 128)
    model.extra = nn.GRU(4, 4)
    view = model.head.weight[0]
    with pytest.raises(ConfigurationError, match="a view of it"):
        tight(model)
    assert {(type(x), x.device.type) for x in model.parameters()} == {(nn.Parameter, "cpu")}
    del view
    gc.collect()
    assert len(loop(model, tight(model), range(2))) == 2
    assert type(model.extra.weight_hh_l0) is nn.Parameter


@pytest.mark.parametrize("case", [attends, swaps_data, keeps_recurrent_layers])
def test_torchs_own_layers_and_habits_work_under_a_budget(on_card, case):
    on_card(case)
