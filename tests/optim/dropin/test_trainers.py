"""``Optimizer`` beside ``torch.optim.AdamW``, under Trainer, Lightning and Accelerate."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn

import layerwise

from . import tiny_models
from .own_loop import assert_same, is_factored

# Of the three libraries, about their own settings and each other.
pytestmark = pytest.mark.filterwarnings(r"ignore:::(?!layerwise)")
OPTIONS = {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.01}
ROWS = torch.randint(200, (16, 6), generator=torch.Generator().manual_seed(0))
LIMIT, UPDATES = 0.5, 4


def new_model(name, width=64):
    import transformers

    torch.manual_seed(0)
    shape = {"vocab_size": 200, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"hidden_size": width, "bos_token_id": 0, "eos_token_id": 0}
    if name == "llama":
        config = transformers.LlamaConfig(intermediate_size=2 * width, **shape)
        return transformers.LlamaForCausalLM(config)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8, **shape, **dropouts))


def check_form(model, optimizer):
    """After clipping, every matrix's gradient is still in factors, but for the tiny positions'."""
    matrices = [param for param in model.parameters() if param.ndim == 2 and len(param) > 8]
    assert set(map(is_factored, matrices)) == {isinstance(optimizer, layerwise.Optimizer)}


def watched(kind, model):
    class Watched(kind):
        def step(self, closure=None):
            loss = closure() if closure else None
            check_form(model, self)
            super().step()
            return loss

    return Watched


def under_trainer(model, kind, folder, resume):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=UPDATES,
        max_grad_norm=LIMIT,
        weight_decay=0.01,
        save_steps=2,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizer_cls_and_kwargs=(kind, OPTIONS)
    )
    trainer.train(str(folder / "checkpoint-2") if resume else None)
    return [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]


def under_lightning(model, kind, folder, resume):
    import lightning

    norms = []

    class Task(lightning.LightningModule):
        def training_step(self, ids):
            ids = ids + self.current_epoch
            return self.model(ids % 200, labels=ids % 200).loss

        def on_before_optimizer_step(self, optimizer):
            norms.append(
                nn.utils.get_total_norm(
                    [p.grad for p in self.parameters() if p.requires_grad]
                ).item()
            )

        def configure_optimizers(self):
            return kind(self.parameters(), **OPTIONS)

    (task := Task()).model = model
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=LIMIT,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(ROWS[:8], 2)
    trainer.fit(task, loader, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return norms


def under_accelerate(model, kind, folder, resume):
    import accelerate

    accelerator, norms = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), []
    model, optimizer = accelerator.prepare(model, kind(model.parameters(), **OPTIONS))
    if resume:
        accelerator.load_state(folder)
    for ids in ROWS.split(2)[4 * resume :]:
        with accelerator.accumulate(model):
            accelerator.backward(model(ids, labels=ids).loss)
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), LIMIT).item())
            optimizer.step()
            optimizer.zero_grad()
        if len(norms) == 2 and accelerator.sync_gradients and not resume:
            accelerator.save_state(folder, safe_serialization=False)
    return norms


@pytest.mark.parametrize("run", [under_trainer, under_lightning, under_accelerate])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_trainer_gets_adamws_weights_and_norms_and_resumes_exactly(name, run, tmp_path):
    ours, theirs, resumed = (new_model(name, 128) for _ in range(3))
    norms = run(ours, watched(layerwise.Optimizer, ours), tmp_path / "ours", False)
    wanted = run(theirs, watched(torch.optim.AdamW, theirs), tmp_path / "theirs", False)
    assert len(norms) == UPDATES and min(norms) > LIMIT
    assert norms == pytest.approx(wanted, rel=1e-5)
    assert_same(ours, theirs, 2e-5)
    assert run(resumed, layerwise.Optimizer, tmp_path / "ours", True)[-2:] == norms[-2:]
    assert_same(resumed, ours, 0)


@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("run", [under_trainer, under_lightning, under_accelerate])
def test_blocks_train_and_resume_under_a_trainer(run, has_budget, tmp_path):
    """The trainers accumulate, clip and schedule, and hand over only parameters or groups."""
    ours, theirs, resumed = (tiny_models.new_model("llama", 64) for _ in range(3))
    blocks = {**tiny_models.BLOCKS, "block_order": "descending"}
    if has_budget:
        blocks |= {
            "memory_budget": tiny_models.least_budget(ours, device="cpu", **blocks),
            "device": "cpu",
        }
    oracle = partial(tiny_models.NewAdamWForEachBlock, theirs, ["model.layers.2", "model.layers.1"])
    norms = run(ours, with_keywords(layerwise.Optimizer, blocks), tmp_path / "ours", False)
    assert norms == pytest.approx(
        run(theirs, with_keywords(oracle, {}), tmp_path / "theirs", False), rel=1e-5
    )
    assert_same(ours, theirs, 2e-5)
    run(resumed, with_keywords(layerwise.Optimizer, blocks), tmp_path / "ours", True)
    assert_same(resumed, ours, 0)


def with_keywords(kind, keywords):
    class Bound(torch.optim.Optimizer):  # Trainer wants such a class.
        def __new__(cls, params, **more):
            return kind(params, **more, **keywords)

    return Bound


def streamed_under_trainer(card, folder):
    with pytest.MonkeyPatch.context() as patch:
        trains_on_the_card(card, folder, patch)


def trains_on_the_card(card, folder, patch):
    import transformers

    device = property(lambda self: self._setup_devices and torch.device("card", 0))
    patch.setattr(transformers.TrainingArguments, "device", device)
    arguments = {"max_steps": 7, "per_device_train_batch_size": 1, "report_to": [], "use_cpu": True}
    arguments |= {"disable_tqdm": True, "gradient_checkpointing": True, "save_steps": 4}
    data, found = [{"input_ids": row, "labels": row} for row in ROWS], []
    for factor in 1, 20:
        model, options = (
            tiny_models.new_model("llama", 128, 6),
            {"device": "card", **tiny_models.BLOCKS},
        )
        budget = factor * tiny_models.least_budget(model, **options)
        optimizer = layerwise.Optimizer(model, memory_budget=budget, **options)
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(folder, **arguments),
            train_dataset=data,
            optimizers=(optimizer, None),
        )
        trainer.accelerator.state.device = trainer.args.device
        trainer.train()
        assert card.max_memory_allocated() <= budget
        found.append(tiny_models.weights(model))
    torch.testing.assert_close(*found, rtol=0, atol=2e-5)


def test_a_trainer_that_moves_the_model_to_the_card_leaves_streamed_weights_away(on_card, tmp_path):
    on_card(streamed_under_trainer, tmp_path)


def test_conv1d_is_whitened_as_a_linear_is():
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    linear, conv, x = nn.Linear(6, 3).double(), Conv1D(3, 6).double(), torch.randn(4, 6).double()
    conv.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    for layer in linear, conv:
        optimizer = layerwise.Optimizer(layer.parameters(), "whitened")
        for limit in 0.1, 0.3:
            layer(x).tanh().square().mean().backward()
            nn.utils.clip_grad_norm_(layer.parameters(), limit)
            optimizer.step()
    torch.testing.assert_close([conv.weight.T, conv.bias], [linear.weight, linear.bias])


def test_under_whitened_a_tied_table_learns_by_adam():
    model = new_model("gpt2").double()
    twin = copy.deepcopy(model)
    adam = torch.optim.Adam([twin.lm_head.weight], 1e-3, (2 ** (-1 / 7), 2 ** (-1 / 69)))
    for net, optimizer in (model, layerwise.Optimizer(model, "whitened")), (twin, adam):
        net(ROWS, labels=ROWS).loss.backward()
        optimizer.step()
    torch.testing.assert_close(model.lm_head.weight, twin.lm_head.weight)


def peak(card, name, is_module, limit):
    gc.collect()
    card.reset_peak_memory_stats()
    model, ids = new_model(name, 256).to("card"), ROWS[:2].to("card")
    optimizer = layerwise.Optimizer(model if is_module else model.parameters(), "adamw")
    for _ in range(2):
        model(ids, labels=ids).loss.backward()
        if limit:
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
    return card.max_memory_allocated()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_clipping_and_building_from_parameters_add_nothing_to_the_peak(on_card, name):
    peak_of = partial(on_card, peak, name)
    assert max(peak_of(True, LIMIT), peak_of(False, None)) <= 1.05 * peak_of(True, None)
