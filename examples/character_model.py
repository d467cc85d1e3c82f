"""Learn a text a character at a time with an LSTM, and write more of it."""

import argparse
import math
from collections import Counter
from pathlib import Path

import layerwise

NOVEL = Path(__file__).resolve().parents[1] / "data/text/persuasion.txt"
STEPS = 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=NOVEL, help="a UTF-8 file")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batches", type=int, default=100, help="in an epoch")
    args = parser.parse_args()

    whole = args.text.read_text(encoding="utf-8-sig")
    cut = len(whole) * 9 // 10
    text = layerwise.recurrent.Text(whole[:cut], min_count=10)
    held_out = layerwise.recurrent.Text(whole[cut:], alpha=text.alpha)
    labels = 1 + len(text.alpha)

    embedding = {"form": "embedding", "size": 32, "vocabulary": labels}
    net = layerwise.Classifier([1, embedding, (256, "lstm"), labels])
    net.finetune(
        text.classifier_batches(STEPS, 32, one_hot=False),
        held_out.classifier_batches(STEPS, 32, one_hot=False),
        "adam",
        learning_rate=5e-3,
        schedule="cosine",
        max_global_norm=1,
        epochs=args.epochs,
        train_batches=args.batches,
        valid_batches=20,
    )

    counts = Counter(text.text)
    unaided = sum(-math.log2((counts[char] + 1) / (cut + labels)) for char in held_out.text)
    learned = min(row["valid"]["loss"] for row in net.history) / math.log(2)
    print("Bits per held-out character")
    print(f"frequencies alone  {unaided / len(held_out.text):.2f}")
    print(f"the net            {learned:.2f}\n")
    start = held_out.text[:STEPS]
    print(start + text.decode(net.predict_sequence(text.encode(start), 300, rng=1)))


if __name__ == "__main__":
    main()
