"""Finetune a language model on a novel, block by block, under Hugging Face's Trainer.

It needs ``pip install transformers accelerate``, and downloads the model. Run it again, and it goes
on from its last checkpoint.
"""

import argparse
import math
from pathlib import Path

import transformers

import layerwise

ROOT = Path(__file__).resolve().parents[1]
MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--memory-budget", default="4GB")
    parser.add_argument("--text", type=Path, default=ROOT / "data/text/persuasion.txt")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument(
        "--offload", choices=["cpu", "disk"], help="by default, as the budget needs"
    )
    parser.add_argument("--output", type=Path, default=ROOT / "output/language-model")
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = " ".join(args.text.read_text(encoding="utf-8-sig").split())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in ids.split(TOKENS)[:-1]]
    cut = len(rows) * 95 // 100

    arguments = transformers.TrainingArguments(
        args.output,
        per_device_train_batch_size=1,  # Factors are small when a step has few tokens.
        per_device_eval_batch_size=2,
        max_steps=args.steps,
        save_steps=50,
        save_total_limit=1,
        logging_steps=10,
        dataloader_pin_memory=False,
        report_to=[],
    )
    # It comes before the trainer, which would otherwise move the whole model to the card.
    options = {"memory_budget": args.memory_budget, "device": arguments.device}
    optimizer = layerwise.Optimizer(model, blocks="auto", lr=5e-4, offload=args.offload, **options)
    print(optimizer.plan())
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows[:cut],
        eval_dataset=rows[cut:],
        optimizers=(optimizer, None),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
    model.save_pretrained(args.output / "model")
    tokenizer.save_pretrained(args.output / "model")
    after = trainer.evaluate()["eval_loss"]
    print(f"Held-out perplexity: {math.exp(before):.1f} before, {math.exp(after):.1f} after")


if __name__ == "__main__":
    main()
