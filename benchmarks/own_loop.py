"""layerwise.Optimizer beside torch.optim.AdamW in one loop: python -m benchmarks.own_loop

Memory is the peak on the simulated card, and time is taken on the CPU; --device cuda takes both
there. --model distilbert needs the package transformers, and downloads the weights.
"""

import argparse
import itertools
from functools import partial

import torch

import layerwise
from tests import simulated_card

from .contenders import REFERENCE, hardware, median_seconds, plain_net
from .peak_memory import in_new_process

DISTILBERT = "distilbert/distilbert-base-uncased"
OURS = partial(layerwise.Optimizer, algo="adamw", lr=1e-5)
OPTIMIZERS = {
    "torch.optim.AdamW": lambda model: torch.optim.AdamW(model.parameters(), 1e-5),
    "torch.optim.AdamW, fused": lambda model: torch.optim.AdamW(
        model.parameters(), 1e-5, fused=True
    ),
    "layerwise": OURS,
    "layerwise, offload='cpu'": partial(OURS, offload="cpu"),
}


def wide(rows, tokens, device):
    model, (x, y) = plain_net(REFERENCE), (torch.randn(rows, REFERENCE[i]) for i in (0, -1))
    return model, lambda: torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))


def distilbert(rows, tokens, device, is_pretrained=True):
    import transformers

    transformers.logging.set_verbosity_error()
    kind = transformers.DistilBertForSequenceClassification
    model = kind.from_pretrained(DISTILBERT) if is_pretrained else kind(kind.config_class())
    ids, labels = torch.randint(1000, 30000, (rows, tokens)), torch.arange(rows) % 2
    return model.train(), lambda: model(ids.to(device), labels=labels.to(device)).loss


MODELS = {"wide": wide, "distilbert": distilbert}
MODELS["distilbert-untrained"] = partial(distilbert, is_pretrained=False)


def steps(name, args, device):
    torch.manual_seed(0)
    model, loss_of_batch = MODELS[args.model](args.rows, args.tokens, device)
    optimizer = OPTIMIZERS[name](model.to(device))
    while True:
        optimizer.zero_grad()
        loss = loss_of_batch()
        loss.backward()
        optimizer.step()
        yield loss.item()


def peak_and_loss(name, args):
    device = "card" if args.device == "cpu" else args.device
    module = simulated_card.install(16 * 2**30) if device == "card" else torch.cuda
    *_, loss = itertools.islice(steps(name, args, device), 3)
    return module.max_memory_allocated(), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="wide")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=64, help="in a row")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    found = {name: in_new_process(peak_and_loss, name, args) for name in OPTIMIZERS}
    loops = {name: steps(name, args, args.device) for name in OPTIMIZERS}
    seconds = median_seconds(loops, rounds=5, steps=2 if args.device == "cpu" else 5)
    print(f"{hardware(args.device)}; {vars(args)}")
    (most, _), usual = found["torch.optim.AdamW"], seconds["torch.optim.AdamW"]
    for name, (peak, loss) in found.items():
        print(
            f"{name:26}{peak / 2**20:7,.0f} MiB{peak / most:6.2f} x{seconds[name]:9.4f} s"
            f"{usual / seconds[name]:6.2f} x   third loss {loss:.6f}"
        )


if __name__ == "__main__":
    main()
