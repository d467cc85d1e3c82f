import gzip
import struct
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile

from .worker_pool import free_port

ROOT = Path(__file__).parents[1]


def test_the_speech_example_beats_ridge_on_both_voices_and_resumes(tmp_path):
    command = [sys.executable, ROOT / "examples/stft_denoise.py", "--small", "--output", tmp_path]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)
    )
    rows = [line.split()[2:] for line in first.stdout.splitlines() if " voice  " in line]
    for ridge, net in (map(float, row) for row in rows):
        assert net < ridge < 0.05
    assert len(rows) == 2
    assert second.stdout == first.stdout
    assert "training hid1" in first.stderr
    assert "training hid1" not in second.stderr
    assert (tmp_path / "small/same-voice.png").read_bytes().startswith(b"\x89PNG")
    with wave.open(str(tmp_path / "small/same-voice-cleaned.wav")) as cleaned:
        assert cleaned.getnframes() > cleaned.getframerate() == 16000
    clean = soundfile.read(ROOT / "data/speech/russian/ru_0012.wav")[0]
    paths = (tmp_path / f"small/same-voice-{x}.wav" for x in ("noisy", "cleaned"))
    noisy, cleaned = (np.var(soundfile.read(x)[0] - clean * 0.05 / clean.std()) for x in paths)
    assert cleaned < noisy / 4


def printed(example, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_same_script_runs_under_torchrun(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    script = [ROOT / "examples/several_devices.py", "--width=32", "--output", tmp_path]
    command = [sys.executable, *launch, *script, "--ratios", "4", "3"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("stage 1/2: training hid1") == 1
    assert float(done.stdout.split()[-1]) > 0.5
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "finetune.pkl",
        "net.pkl",
        "pretrain.pkl",
    ]


@pytest.fixture
def pictures(tmp_path):
    """Files laid out as Fashion-MNIST's, of ten noisy patterns."""
    random = np.random.default_rng(0)
    patterns = random.integers(200, size=(10, 28, 28))
    for split, rows in ("train", 480), ("t10k", 50):
        labels = random.integers(10, size=rows)
        images = patterns[labels] + random.integers(50, size=(rows, 28, 28))
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            content = gzip.compress(header + array.astype(np.uint8).tobytes(), 1)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(content)
    return tmp_path


def test_the_autoencoder_example_beats_the_mean_image(pictures):
    *_, pca, autoencoder = printed("deep_autoencoder.py", pictures, "--epochs", "20").splitlines()
    variance_of_pixels = (200**2 + 50**2) / 12 / 255**2
    assert 0 < float(pca.split()[1]) < variance_of_pixels / 5
    assert float(autoencoder.split()[1]) < variance_of_pixels / 2


def test_the_classifier_example_learns_or_says_where_to_get_its_data(pictures):
    output = printed("image_classifier.py", pictures, "--epochs", "1", "--stage-batches", "2")
    assert output.endswith("50 test images: 100.0%\n")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        printed("image_classifier.py", pictures / "elsewhere")
    assert "dataset-fashion-mnist" in caught.value.stderr


def test_the_few_labels_example_learns_from_two_of_a_class(pictures):
    output = printed("few_labels.py", pictures, "--labels=20", "--epochs=2")
    assert output.endswith("after pretraining  100.0%\n")


def test_the_character_model_beats_the_frequencies_of_letters():
    lines = printed("character_model.py", "--epochs", "1", "--batches", "30").splitlines()
    unaided, learned = (float(line.split()[-1]) for line in lines[1:3])
    assert learned < unaided - 0.2
    assert len("\n".join(lines[4:])) > 300


def test_the_language_model_example_lowers_the_perplexity(tmp_path):
    import transformers

    letters = [chr(code) for code in range(33, 127)] + ["\u0120"]  # The last is GPT-2's space.
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=2, n_head=2, n_positions=128)
    transformers.set_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--output", tmp_path / "run", "--steps=40"
    *_, before, _, after, _ = printed("language_model.py", *flags).split()
    assert float(after) < 0.8 * float(before)
