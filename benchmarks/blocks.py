"""Training a language model by blocks, beside fused AdamW, LoRA and BAdam.

    python -m benchmarks.blocks speed      # A step's time over a whole round.
    python -m benchmarks.blocks quality    # Held-out loss at equal time, at three rates each.
    python -m benchmarks.blocks peaks      # Each method's peak on the simulated card.
    python -m benchmarks.blocks budget     # A large model under a budget, on that card and the CPU.
    python -m benchmarks.blocks seven      # The plan for Llama 2-7B's shape, and a check of it.

The weights are bfloat16, and the text is the novel in ``data/``. It downloads the models.
"""

import argparse
import itertools
import threading
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import layerwise
from layerwise.system.limits import anonymous_bytes
from tests import simulated_card

from .contenders import hardware
from .peak_memory import in_new_process

NOVEL = Path(__file__).parents[1] / "data/text/persuasion.txt"
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
RATES = {
    "AdamW": (5e-5, 1.5e-4, 4e-4),
    "AdamW, float32 copy": (5e-5, 1.5e-4, 4e-4),
    "LoRA": (7e-4, 2e-3, 5e-3),
    "badam": (3e-4, 1e-3, 2e-3),
    "layerwise": (2e-4, 5e-4, 1e-3),
}
fused = partial(torch.optim.AdamW, weight_decay=0, fused=True)


class WithCopy:
    """Fused AdamW on a float32 copy of the weights, so that rounding loses no update."""

    def __init__(self, params, lr):
        self.pairs = [(param, param.detach().float()) for param in params]
        self.inner = fused([copy for _, copy in self.pairs], lr=lr)
        self.param_groups, self.zero_grad = self.inner.param_groups, self.inner.zero_grad

    @torch.no_grad()
    def step(self):
        for param, copy in self.pairs:
            copy.grad, param.grad = param.grad.float(), None
        self.inner.step()
        for param, copy in self.pairs:
            param.copy_(copy)


def loaded(name):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).train()


def text_rows(tokens):
    """Return shuffled rows to train on, and held-out ones from the text's last tenth."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    ids = tokenizer(NOVEL.read_text("utf-8-sig"), verbose=False).input_ids
    rows = torch.tensor(ids).unfold(0, tokens, tokens)
    cut = len(rows) * 9 // 10
    return rows[torch.randperm(cut, generator=torch.Generator().manual_seed(0))], rows[cut::3]


def with_lora(model):
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )


def prepared(method, rate, device="cpu", **options):
    model = (with_lora(loaded(SMALL)) if method == "LoRA" else loaded(SMALL)).to(device)
    params = [param for param in model.parameters() if param.requires_grad]
    if method == "layerwise":
        return model, layerwise.Optimizer(model, blocks="auto", lr=rate, weight_decay=0, **options)
    if method == "badam":
        from badam import BlockOptimizer

        named, options = list(model.named_parameters()), {"switch_mode": "random", **options}
        return model, BlockOptimizer(fused(params, lr=rate), named, verbose=0, **options)
    return model, (WithCopy if "copy" in method else fused)(params, lr=rate)


def step(model, optimizer, row):
    model(input_ids=row[None], labels=row[None], use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def speed(args):
    """The methods take turns step by step. In 60 steps, both block methods finish a round.

    For that, badam changes its block every second step. It is charged for one change in 50 steps,
    which is its default.
    """
    options = {"badam": {"switch_block_every": 10**9}}
    runs = {method: prepared(method, 1e-5, **options.get(method, {})) for method in args.methods}
    rows, seconds = text_rows(args.tokens)[0], dict.fromkeys(runs, 0.0)
    for number, (method, run) in itertools.product(range(120), runs.items()):
        if number >= 60 or number < 2 or method == "layerwise":  # The first round warms up.
            start = time.perf_counter()
            step(*run, rows[number])
            spent = time.perf_counter() - start
            if method == "badam" and number % 2:
                run[1].switch_trainable_params()
                step(*run, rows[number])  # It allocates the new state.
                spent += (time.perf_counter() - start - 2 * spent) * 2 / 50
            seconds[method] += spent / 60 * (number >= 60)
    for method, own in seconds.items():
        print(f"{method:22}{own:7.3f} s a step; ours takes {seconds['layerwise'] / own:.2f} of it")


def curve(method, rate, args):
    """Return the steps, and the held-out loss at the start and after each quarter of the time."""
    torch.set_num_threads(args.threads)
    (model, optimizer), (rows, held) = prepared(method, rate), text_rows(args.tokens)
    used, steps, losses = 0.0, 0, []
    for quarter in range(5):
        while used < args.seconds * quarter / 4:
            start = time.perf_counter()
            for group in optimizer.param_groups:
                group["lr"] = rate * (1 - used / args.seconds)
            step(model, optimizer, rows[steps % len(rows)])
            used, steps = used + time.perf_counter() - start, steps + 1
        with torch.no_grad():
            sums = [model(input_ids=x, labels=x).loss.item() * len(x) for x in held.split(8)]
        losses.append(sum(sums) / len(held))
    return steps, losses


def quality(args):
    for method in args.methods:
        for rate in RATES[method]:
            steps, losses = in_new_process(curve, method, rate, args)
            shown = " ".join(f"{loss:.3f}" for loss in losses)
            gain = losses[0] - losses[-1]
            print(f"{method:22}{rate:8.1e}{steps:5} steps  {shown}  gain {gain:.3f}", flush=True)


def peak_on_card(method, args):
    card = simulated_card.install(16 * 2**30)
    order = {"badam": {"switch_mode": "ascending"}, "layerwise": {"block_order": "ascending"}}
    run = prepared(method, 1e-5, "card", **order.get(method, {}))
    for row in text_rows(args.tokens)[0][:2]:
        step(*run, row.to("card"))
    return card.max_memory_allocated()


def peaks(args):
    for method in args.methods:
        print(f"{method:22}{in_new_process(peak_on_card, method, args) / 1e6:7,.0f} MB", flush=True)


class HostPeak:
    """The CPU's anonymous memory, under the names of a card's."""

    def __init__(self):
        self.reset_peak_memory_stats()
        threading.Thread(target=self.watch, daemon=True).start()

    def watch(self):
        while not time.sleep(0.005):
            self.peak = max(self.peak, anonymous_bytes())

    def reset_peak_memory_stats(self):
        self.peak = 0

    def max_memory_allocated(self):
        return self.peak

    memory_allocated = staticmethod(anonymous_bytes)


def seven_billion(layers):
    config = transformers.LlamaConfig(num_hidden_layers=layers)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).bfloat16()


def under_budget(name, device, budget, is_lora, checkpoints):
    """Return the peak while the first, a middle and the last block train, and what each leaves."""
    meter = simulated_card.install(16 * 2**30) if device == "card" else HostPeak()
    model, rows = loaded(name) if name else seven_billion(4), text_rows(256)[0] % 32000
    if not name:
        for tensor in (*model.to_empty(device="cpu").parameters(), *model.buffers()):
            tensor.detach().uniform_(0, 0.001)
    if checkpoints:
        model.gradient_checkpointing_enable()
    options = {"algo": "adamw", "lr": 1e-5, "memory_budget": budget, "device": device}
    if is_lora:
        model = with_lora(model)
    else:
        layers = model.model.layers
        options |= {"blocks": [layers[0], layers[len(layers) // 2], layers[-1]]}
        options |= {"block_steps": 2, "block_order": "ascending"}
    optimizer, found = layerwise.Optimizer(model, **options), []
    for pair in rows[: 2 if is_lora else 6].split(2):
        for row in pair:
            step(model, optimizer, row.to(device))
        found.append(
            f"{meter.max_memory_allocated() / 1e9:.2f} ({meter.memory_allocated() / 1e9:.2f})"
        )
        meter.reset_peak_memory_stats()
    return f"plan {optimizer.plan().peak_bytes / 1e9:.2f}, peak (and rest) {', '.join(found)} GB"


def budget(args):
    cases = [("card", "2.5GB", False), ("card", "2GB", True), ("cpu", "2.5GB", False)]
    for is_lora, (device, size, checkpoints) in itertools.product((False, True), cases):
        found = in_new_process(under_budget, LARGE, device, size, is_lora, checkpoints)
        what = f"{'LoRA' if is_lora else 'blocks'}, {device}, {size}{', checkpoints' * checkpoints}"
        print(f"{what:34}{found}", flush=True)


def plan_of_seven():
    simulated_card.install(4 * 10**9)
    options = {"blocks": "auto", "memory_budget": "4GB", "device": "card"}
    return str(layerwise.Optimizer(seven_billion(32), **options).plan())


def seven(args):
    print(in_new_process(plan_of_seven))
    print("With four layers:", in_new_process(under_budget, None, "card", "4GB", False, True))


def main():
    parts = {part.__name__: part for part in (speed, quality, peaks, budget, seven)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--methods", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    print(f"{hardware('cpu')}; {vars(args)}", flush=True)
    parts[args.part](args)


if __name__ == "__main__":
    main()
