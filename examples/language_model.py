"""Finetune a small language model on a novel, under Hugging Face's Trainer.

It needs ``pip install transformers accelerate``, and downloads the model. Run it again, and it goes
on from its last checkpoint.
"""

import argparse
import math
from pathlib import Path

import transformers

import layerwise

ROOT = Path(__file__).resolve().parents[1]
TOKENS = 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=ROOT / "data/text/persuasion.txt")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--offload", choices=["cpu", "disk"], default=False, help="the state")
    parser.add_argument("--output", type=Path, default=ROOT / "output/language-model")
    args = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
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
    options = {"algo": "adamw", "lr": 1e-4, "offload": args.offload}
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows[:cut],
        eval_dataset=rows[cut:],
        optimizer_cls_and_kwargs=(layerwise.Optimizer, options),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
    after = trainer.evaluate()["eval_loss"]
    print(f"Held-out perplexity: {math.exp(before):.1f} before, {math.exp(after):.1f} after")


if __name__ == "__main__":
    main()
