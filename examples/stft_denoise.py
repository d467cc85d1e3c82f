"""Remove noise from speech: pretrain and finetune a wide net on log-magnitude spectra.

Stop it at any moment and run it again: it resumes. It writes only into the output folder.
"""

import argparse
import importlib.util
import logging
import wave
from pathlib import Path

import h5py
import numpy as np
import torch
from tqdm.contrib.logging import logging_redirect_tqdm

import layerwise

ROOT = Path(__file__).resolve().parents[1]
FRAME, HOP, CONTEXT = 2048, 256, 8
WINDOW = torch.hann_window(FRAME)
SIGNAL_TO_NOISE_DB = 0


def read_wav(path):
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32)
    return torch.from_numpy(samples * (0.05 / samples.std()))  # Every clip equally loud.


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((samples.clamp(-1, 1).numpy() * 32767).astype("<i2").tobytes())


def add_noise(clean, path):
    noise = np.random.default_rng(list(path.name.encode())).standard_normal(len(clean), np.float32)
    return clean + torch.from_numpy(noise) * 0.05 * 10 ** (-SIGNAL_TO_NOISE_DB / 20)


def stft(samples):
    return torch.stft(samples, FRAME, HOP, window=WINDOW, return_complex=True).T


def log_magnitudes(samples):
    return stft(samples).abs().log1p().numpy()


def windows(frames):
    """For each frame, the 8 around it, less their top bin: 8192 values."""
    around = np.arange(len(frames))[:, None] + np.arange(CONTEXT) - CONTEXT // 2
    return frames[around.clip(0, len(frames) - 1), :-1].reshape(len(frames), -1)


def write_dataset(path, splits):
    partial = path.with_suffix(".partial")  # So that a killed run leaves no half-written data.
    with h5py.File(partial, "w") as file:
        for split, clips in splits.items():
            clean = [read_wav(clip) for clip in clips]
            noisy = [log_magnitudes(add_noise(*pair)) for pair in zip(clean, clips, strict=True)]
            file[f"{split}/x"] = np.concatenate([windows(frames) for frames in noisy])
            file[f"{split}/y"] = np.concatenate([log_magnitudes(samples) for samples in clean])
            file[f"{split}/noisy"] = np.concatenate(noisy)
    partial.replace(path)


def denoise(net, noisy):
    """The predicted magnitudes, with the noisy phases."""
    magnitudes = torch.from_numpy(net.predict(windows(log_magnitudes(noisy)))).expm1().clamp(min=0)
    spectrum = torch.polar(magnitudes, stft(noisy).angle())
    return torch.istft(spectrum.T, FRAME, HOP, window=WINDOW, length=len(noisy))


def draw_spectrograms(path, versions):
    """Of the first four seconds, up to 4 kHz."""
    from matplotlib.figure import Figure  # An extra, without which there is just no picture.

    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(versions), sharey=True)
    for axes, (title, samples) in zip(panels, versions.items(), strict=True):
        frames = log_magnitudes(samples[: 4 * 16000])[:, : FRAME // 4]
        extent = 0, len(frames) * HOP / 16000, 0, 4
        axes.imshow(frames.T, "magma", origin="lower", aspect="auto", extent=extent, vmin=0, vmax=3)
        axes.set(title=title, xlabel="seconds")
    panels[0].set_ylabel("kHz")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a narrow net, for a quick look")
    parser.add_argument("--output", type=Path, default=ROOT / "output")
    args = parser.parse_args()
    hidden = [256, 256] if args.small else [8192, 4096, 2730, 2048, 1025]
    folder = args.output / ("small" if args.small else "reference")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {folder}; this needs up to {0.5 if args.small else 7.5} GB of disk.")

    russian, english = (
        sorted((ROOT / "data" / "speech" / name).glob("*.wav")) for name in ("russian", "english")
    )
    tests = {"same voice": russian[10:], "other voice": english}
    if not (folder / "stft.h5").exists():
        write_dataset(folder / "stft.h5", {"train": russian[:9], "valid": russian[9:10], **tests})

    with h5py.File(folder / "stft.h5") as data:
        train, valid = ((data[f"{split}/x"], data[f"{split}/y"]) for split in ("train", "valid"))
        net = layerwise.Regressor([8192, *hidden, 1025])
        shared = {
            "learning_rate": 1e-5,  # With 8192 inputs and momentum, more kills the units.
            "momentum": 0.9,
            "valid_batches": 8,
            "save_every": 2.0,
            "resume": True,
        }
        net.pretrain(
            train,
            valid,
            algo="layerwise",
            epochs=1,
            train_batches=64,
            save_progress=folder / "pretrain.pkl",
            **shared,
        )
        net.finetune(
            train,
            valid,
            algo="rmsprop",
            epochs=3 if args.small else 2,
            schedule="cosine",
            save_progress=folder / "finetune.pkl",
            **shared,
        )

        mean = train[1][:].mean(axis=0)
        print(f"{'Mean squared error':20}{'noisy input':>14}{'the mean':>14}{'the net':>14}")
        for split in tests:
            x, y, noisy = (data[f"{split}/{name}"] for name in ("x", "y", "noisy"))
            errors = [np.mean((guess - y[:]) ** 2) for guess in (noisy[:], mean, net.predict(x))]
            print(f"{split:20}" + "".join(f"{error:14.4f}" for error in errors))

    for split, clips in tests.items():
        clean, name = read_wav(clips[0]), split.replace(" ", "-")
        noisy = add_noise(clean, clips[0])
        versions = {"noisy": noisy, "cleaned": denoise(net, noisy), "clean": clean}
        for version in "noisy", "cleaned":
            write_wav(folder / f"{name}-{version}.wav", versions[version])
        if can_draw := importlib.util.find_spec("matplotlib"):
            draw_spectrograms(folder / f"{name}.png", versions)
    used = sum(path.stat().st_size for path in folder.iterdir())
    print(f"Noisy and cleaned WAV files are in {folder}, which now holds {used / 1e9:.2f} GB.")
    print("So are their spectrograms." if can_draw else 'For pictures: pip install ".[plots]"')


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("layerwise").setLevel(logging.INFO)
    with logging_redirect_tqdm():
        main()
