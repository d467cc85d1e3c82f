"""layerwise.Optimizer beside torch's optimizers in one loop: python -m benchmarks.own_loop

Memory is the peak on the simulated card, and time is taken on the CPU; --device cuda takes both
there. The language models need the package transformers, and download their weights.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import torch

import layerwise
from tests import simulated_card

from .contenders import REFERENCE, hardware, median_seconds, plain_net
from .peak_memory import in_new_process

NOVEL = Path(__file__).parents[1] / "data/text/persuasion.txt"
PLAIN, FUSED = "AdamW", "AdamW, fused"


class InBackward:
    """One fused AdamW for each parameter, which steps as soon as its gradient is there."""

    def __init__(self, params, lr):
        for param in params:
            param.register_post_accumulate_grad_hook(
                partial(self.update, OPTIMIZERS[FUSED]([param], lr=lr))
            )

    @staticmethod
    def update(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    def step(self):
        pass

    zero_grad = step


OPTIMIZERS = {
    PLAIN: torch.optim.AdamW,
    FUSED: partial(torch.optim.AdamW, fused=True),
    "AdamW, in the backward pass": InBackward,
    "Adafactor": torch.optim.Adafactor,
    "layerwise": layerwise.Optimizer,
    "layerwise, offload='cpu'": partial(layerwise.Optimizer, offload="cpu"),
}


def wide(args, device):
    model, (x, y) = plain_net(REFERENCE), (torch.randn(args.rows, REFERENCE[i]) for i in (0, -1))
    return model, lambda: torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))


def language_model(name, args, device):
    """Each step takes new text from the novel. There is no dropout, so that losses compare."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=args.dtype)
    text = " ".join(NOVEL.read_text("utf-8-sig").split()[1000:])
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    batches = (x.view(args.rows, -1).to(device) for x in ids.split(args.rows * args.tokens))
    return model.eval(), lambda: model(x := next(batches), labels=x, use_cache=False).loss


MODELS = {
    "wide": wide,
    "smollm2": partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "distilgpt2": partial(language_model, "distilbert/distilgpt2"),
}


def steps(name, args, device, losses):
    torch.manual_seed(0)
    model, loss_of_batch = MODELS[args.model](args, device)
    params = list(model.to(device).parameters())
    # Adafactor's rate is relative to the size of each tensor.
    optimizer = OPTIMIZERS[name](params, lr=1e-3 if name == "Adafactor" else 2e-5)
    while True:
        loss = loss_of_batch()
        loss.backward()
        if args.clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield losses.append(loss.item())


def peak(name, args):
    device = "card" if args.device == "cpu" else args.device
    module = simulated_card.install(16 * 2**30) if device == "card" else torch.cuda
    list(itertools.islice(steps(name, args, device, []), 2))
    return module.max_memory_allocated()


def timed(name, args):
    """Return its speed beside fused AdamW's, which takes turns with it, its time and last loss."""
    loops = {"fused": steps(FUSED, args, args.device, [])}
    loops["own"] = steps(name, args, args.device, losses := [])
    seconds = median_seconds(loops, rounds=args.rounds, steps=1 if args.device == "cpu" else 5)
    return seconds["fused"] / seconds["own"], seconds["own"], losses[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="wide")
    parser.add_argument("--rows", type=int, help="by default 32, and 1 for a language model")
    parser.add_argument("--tokens", type=int, default=128, help="in a row")
    parser.add_argument("--dtype", default="float32", help="of a language model's weights")
    parser.add_argument("--clip", action="store_true", help="call torch's clip_grad_norm_")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--rounds", type=int, default=7, help="0 takes no times")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    args.rows = args.rows or (32 if args.model == "wide" else 1)
    print(f"{hardware(args.device)}; {vars(args)}")
    first = None
    for name in args.optimizers:
        size = in_new_process(peak, name, args)
        line = f"{name:30}{size / 2**20:7,.0f} MiB{size / (first := first or size):6.2f} x"
        if args.rounds:
            speed, seconds, loss = in_new_process(timed, name, args)
            line += f"{seconds:9.3f} s{speed:6.2f} x as fast as fused; last loss {loss:.5f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
