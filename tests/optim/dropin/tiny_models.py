"""Tiny random models of four families, and a plain loop that trains them a block at a time."""

import copy

import torch
from torch import nn

import layerwise

FAMILIES = "llama", "gpt2", "bert", "conv"
LAYERS, STEPS, WARMUP, LIMIT = 3, 3, 2, 0.5
OPTIONS = {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.01}
BLOCKS = {"blocks": "auto", "block_steps": STEPS, "block_warmup": WARMUP}
STACKS = {
    "llama": "model.layers",
    "gpt2": "transformer.h",
    "bert": "bert.encoder.layer",
    "conv": "stack",
}


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(2, width)

    def forward(self, x):
        return x + self.norm(self.conv(x)).tanh()


class ConvNet(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, width, 1), nn.Linear(width, 3)
        self.stack = nn.Sequential(*(Residual(width) for _ in range(layers)))

    def forward(self, ids):
        x = self.stem(ids.view(-1, 1, 2, 3).to(self.stem.weight.dtype) / 100)
        return nn.functional.cross_entropy(self.head(self.stack(x).mean((2, 3))), ids[:, 0] % 3)


def new_model(name, width=32, layers=LAYERS):
    import transformers

    torch.manual_seed(0)
    if name == "conv":
        return ConvNet(width, layers)
    shape = {"vocab_size": 200, "num_hidden_layers": layers, "num_attention_heads": 2}
    shape |= {"hidden_size": width, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    if name == "llama":
        config = transformers.LlamaConfig(intermediate_size=2 * width, **shape)
        return transformers.LlamaForCausalLM(config)
    if name == "bert":
        shape |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(intermediate_size=2 * width, **shape)
        return transformers.BertForMaskedLM(config)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8, **shape, **dropouts))


def loss_of(model, number, rows=2):
    ids = torch.randint(200, (rows, 6), generator=torch.Generator().manual_seed(number))
    ids = ids.to(next(model.parameters()).device)
    return model(ids) if isinstance(model, ConvNet) else model(input_ids=ids, labels=ids).loss


def loop(model, optimizer, steps=range(4 * STEPS), rows=2):
    """Accumulate two batches a step, and clip. Return the block of each step."""
    names = []
    for step in steps:
        names.append(getattr(optimizer, "block", None))
        for part in 0, 1:
            loss_of(model, 2 * step + part, rows).backward()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
    return names


class NewAdamWForEachBlock(torch.optim.AdamW):
    """The oracle. It trains the modules with these ``names`` in turn, each from a new state."""

    def __init__(self, model, names, params=None, **options):
        self.model, self.names, self.count = model, names, 0
        super().__init__(model.parameters() if params is None else params, **options)
        self.choose()

    def choose(self):
        self.model.requires_grad_(False)
        self.block = self.names[self.count // STEPS % len(self.names)]
        self.model.get_submodule(self.block).requires_grad_(True)
        self.state.clear()

    def step(self, closure=None):
        loss, rates = closure and closure(), [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["lr"] *= min(1, (self.count % STEPS + 1) / WARMUP)
        super().step()
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["lr"] = rate
        self.count += 1
        if self.count % STEPS == 0:
            self.zero_grad()
            self.choose()
        return loss


def weights(model):
    return {name: x.detach().cpu().clone() for name, x in model.state_dict().items()}


def assert_trained_as_by_torch(model, start, names, rows=2):
    twin = copy.deepcopy(start)
    loop(twin, NewAdamWForEachBlock(twin, names[::STEPS], **OPTIONS), range(len(names)), rows)
    torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=2e-5)
    assert max((x - weights(start)[name]).abs().max() for name, x in weights(model).items()) > 1e-3


def least_budget(model, **options):
    try:
        layerwise.Optimizer(model, memory_budget=1, **options)
    except layerwise.MemoryBudgetError as error:
        return error.needed_bytes
    raise AssertionError("one byte was enough")
