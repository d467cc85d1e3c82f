"""The options of a training call as flags, made from the same groups that check them."""

import argparse
import ast
from dataclasses import Field, fields
from typing import Any

from ..options import groups

# Those that only take callables have no flag.
_HELP = {
    groups.Batching: {
        "batch_size": "rows in a batch; 0 is all",
        "accum_steps": "batches for each update",
        "train_batches": "batches in an epoch; all by default",
        "valid_batches": "batches in a validation; all by default",
        "shuffle": "a new order of rows in each epoch",
    },
    groups.Stopping: {
        "epochs": "the most epochs of each stage; no limit by default",
        "validate_every": "epochs between validations",
        "patience": "validations without improvement that a stage bears; 'none' never stops",
        "min_improvement": "the relative gain that counts as one",
        "keep_best": "end each stage with its best weights",
    },
    groups.OptimizerOptions: {
        "learning_rate": "the size of a step",
        "momentum": "from 0 to below 1",
        "nesterov": "Nesterov's momentum",
        "rms_halflife": "of rmsprop's and adadelta's averages, in updates",
        "rms_regularizer": "the rules' epsilon",
        "beta1_halflife": "of adam's mean, in updates",
        "beta2_halflife": "of adam's mean square, in updates",
        "betas": "in place of those two, as in 0.9,0.999",
        "weight_decay": "adamw's, for which the default is 0.01",
        "rprop_increase": "a step's factor while its sign holds",
        "rprop_decrease": "a step's factor when its sign flips",
        "rprop_min_step": "rprop's smallest step",
        "rprop_max_step": "rprop's largest step",
        "final_lr": "the rate that adabound closes in on",
        "gamma": "how fast it does",
        "schedule": "'cosine', which needs --epochs",
        "warmup_steps": "updates over which the rate rises",
    },
    groups.Clipping: {
        "max_gradient_elem": "for each element",
        "adaptive_clipping": "for each unit, as a share of its weights' norm",
        "max_gradient_norm": "for each parameter",
        "max_global_norm": "for all together",
    },
    groups.Penalties: {
        "weight_l1": "on the weights' mean magnitude",
        "weight_l2": "on their mean square",
        "hidden_l1": "on the hidden outputs' mean magnitude",
        "contractive": "on their derivatives by the input",
    },
    groups.Perturbations: {
        **{
            f"{x}_dropout": f"the share of {x} values dropped"
            for x in ("input", "hidden", "output")
        },
        **{
            f"{x}_noise": f"the spread of noise on {x} values"
            for x in ("input", "hidden", "output")
        },
        "dropout": "by pattern, as in \"{'hid*': 0.1}\"",
        "noise": "likewise",
    },
    groups.Shortcuts: {
        "freeze": "a stage trains only its own layer",
        "precision": "'bf16' or 'fp16' arithmetic",
    },
    groups.Heads: {"similarity": "the weight of the similarity loss, under --algo local"},
    groups.Monitoring: {
        "monitors": "record the share of values below a level, as in \"{'hid1': 0.1}\"",
        "monitor_gradients": "record the gradients' squared norms",
    },
    groups.Memory: {
        "memory_budget": "the most memory on the device, as in 4GB or 1.5GiB",
        "micro_batch": "rows on the device at a time",
        "offload": "where optimizer state lives: cpu, disk or false",
        "offload_weights": "where matrices live: cpu, disk or false",
        "scratch_dir": "the folder for what goes to disk",
        "recompute": "compute activations again in the backward pass",
        "prefetch": "read ahead in a thread",
        "compile": "run the update rule as native code",
    },
    groups.Saving: {
        "save_progress": "the progress file",
        "save_every": "epochs between saves, or minutes if written as 2.0; 10.0 by default",
        "resume": "go on from the progress file, by default OUTPUT's name with -progress.pkl",
    },
    groups.Reporting: {"progress": "draw bars; by default, on a terminal"},
    groups.Sharing: {
        "ratios": "each process's share under torchrun, as in 4,3, or auto",
        "distributed": "share the run under torchrun",
    },
}
_OTHERS = {
    "subalgo": "the rule inside stages; rmsprop by default",
    "stage_options": "options stage by stage, as in \"[{'epochs': 1}]\"",
    "max_updates": "another name for --epochs",
    "iteration_size": "sets --train-batches and --valid-batches",
}
_PATHS = "save_progress", "scratch_dir"
_WORDS = {"true": True, "false": False, "none": None}


def value(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def add_to(parser: argparse.ArgumentParser) -> None:
    """An option that is not given is left out, so that the library's default holds."""
    for kind, described in _HELP.items():
        group = parser.add_argument_group(kind.__name__.lower())
        for field in (field for field in fields(kind) if field.name in described):
            _add(group, field, described[field.name])
    group = parser.add_argument_group("stages and other names")
    for name, text in _OTHERS.items():
        group.add_argument(
            _flag(name), type=value, default=argparse.SUPPRESS, metavar="X", help=text
        )


def _add(group: Any, field: "Field[Any]", text: str) -> None:
    name, default = field.name, field.default_factory()  # type: ignore[operator]
    text += f" (default: {default})" if default and not isinstance(default, bool) else ""
    shared = {"dest": name, "default": argparse.SUPPRESS}
    if field.type not in (bool, bool | None):
        kind, label = (str, "PATH") if name in _PATHS else (value, "X")
        group.add_argument(_flag(name), type=kind, metavar=label, help=text, **shared)
        return
    text += f"; on unless {_flag(f'no_{name}')}" * bool(default)
    group.add_argument(
        _flag(name), type=value, nargs="?", const=True, metavar="false", help=text, **shared
    )
    group.add_argument(_flag(f"no_{name}"), action="store_false", help=argparse.SUPPRESS, **shared)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def given_in(arguments: argparse.Namespace) -> dict[str, Any]:
    names = {*_OTHERS, *(name for described in _HELP.values() for name in described)}
    return {name: given for name, given in vars(arguments).items() if name in names}
