"""Remove noise from speech: train a wide net on log-magnitude spectra, and use it as a live effect.

Stop it at any moment and run it again: it resumes. It writes only into the output folder.
"""

import argparse
import collections
import logging
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure
from tqdm.contrib.logging import logging_redirect_tqdm

import layerwise

ROOT = Path(__file__).resolve().parents[1]
FRAME, HOP, CONTEXT, LOOKAHEAD = 2048, 256, 8, 3
WINDOW = torch.hann_window(FRAME)
LOUDNESS = 0.05  # Of every clip, and of the noise.
RIDGE_STRENGTHS = 3e3, 1e4, 3e4


def read_wav(path, rate):
    samples, own = soundfile.read(path, dtype="float32", always_2d=True)
    if own != rate or len(samples) < 2 * FRAME or not samples.std():
        raise SystemExit(f"{path} must have {2 * FRAME} samples or more at {rate} Hz, not silent.")
    return torch.from_numpy(samples.mean(axis=1) * (LOUDNESS / samples.std()))


def add_noise(clean, path, draw=0):
    random = np.random.default_rng([*path.name.encode(), *[draw] * bool(draw)])
    return clean + LOUDNESS * torch.from_numpy(random.standard_normal(len(clean), np.float32))


def log_magnitudes(samples):
    return (
        torch.stft(samples, FRAME, HOP, window=WINDOW, return_complex=True).T.abs().log1p().numpy()
    )


def dataset(clips, draws=(0,), rate=16000):
    """For each draw of noise, windows of 8 noisy frames less their top bin, and a clean frame."""
    pairs = [(read_wav(clip, rate), clip) for clip in clips]
    noisy = [log_magnitudes(add_noise(*pair, draw))[:, :-1] for draw in draws for pair in pairs]
    clean = [log_magnitudes(samples) for samples, _ in pairs] * len(draws)
    return layerwise.recordings(noisy, clean, window=CONTEXT, lookahead=LOOKAHEAD)


def splits(folder=None):
    """The clips to train on, to validate on, and to test on."""
    folders = [folder] if folder else [ROOT / "data/speech" / x for x in ("russian", "english")]
    clips, *others = (sorted(x.glob("*.[wW][aA][vV]")) for x in folders)
    if len(clips) < 3:
        raise SystemExit(f"{folder} needs three WAV files or more, to train, validate and test on.")
    cut, end = len(clips) - max(2, len(clips) // 4), len(clips) - max(1, len(clips) // 6)
    tests = dict(zip(["same voice", "other voice"], [clips[end:], *others], strict=False))
    return clips[:cut], clips[cut:end], tests


def error(guess, clean):
    return np.mean((guess - clean[:]) ** 2)


def ridge(train, valid):
    """The weights and bias of a linear model, whose penalty is chosen on the validation clips."""
    x, y = train
    blocks = [slice(start, start + 2048) for start in range(0, len(x), 2048)]
    x_mean, y_mean = (sum(part[rows].sum(axis=0) for rows in blocks) / len(x) for part in train)
    covariance, cross = np.zeros((8192, 8192), np.float32), np.zeros((8192, 1025), np.float32)
    for rows in blocks:
        centred = x[rows] - x_mean
        covariance += centred.T @ centred
        cross += centred.T @ (y[rows] - y_mean)
    variances, models = covariance.diagonal().copy(), []
    for strength in RIDGE_STRENGTHS:
        np.fill_diagonal(covariance, variances + strength)
        root = torch.linalg.cholesky(torch.from_numpy(covariance))
        weights = torch.cholesky_solve(torch.from_numpy(cross), root).numpy()
        models.append(np.vstack([weights, y_mean - x_mean @ weights]))
    return min(models, key=lambda model: error(valid[0][:] @ model[:-1] + model[-1], valid[1]))


def denoise(net, noisy):
    """Clean a hop at a time, as a live effect would: predicted magnitudes, and noisy phases."""
    live, phases = net.stream(), collections.deque(maxlen=LOOKAHEAD + 1)
    padded = torch.nn.functional.pad(noisy, (2 * FRAME, 2 * FRAME))
    cleaned = torch.zeros_like(padded)
    for number, frame in enumerate(padded.unfold(0, FRAME, HOP)):
        spectrum = torch.fft.rfft(frame * WINDOW)
        phases.append(spectrum.angle())
        for guess in torch.from_numpy(live(spectrum[None, :-1].abs().log1p().numpy())):
            piece = torch.fft.irfft(torch.polar(guess.expm1().clamp(min=0), phases[0])) * WINDOW
            cleaned[(number - LOOKAHEAD) * HOP :][:FRAME] += piece
    return cleaned[2 * FRAME : -2 * FRAME] * HOP / WINDOW.square().sum()


def draw_spectrograms(path, versions, rate):
    """Of the first four seconds, in the lower half of the band."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = figure.subplots(1, len(versions), sharey=True)
    for axes, (title, samples) in zip(panels, versions.items(), strict=True):
        frames = log_magnitudes(samples[: 4 * rate])[:, : FRAME // 4]
        extent = 0, len(frames) * HOP / rate, 0, rate / 4000
        axes.imshow(frames.T, "magma", origin="lower", aspect="auto", extent=extent, vmin=0, vmax=3)
        axes.set(title=title, xlabel="seconds")
    panels[0].set_ylabel("kHz")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a narrow net, for a quick look")
    parser.add_argument("--speech", type=Path, help="your own folder of clean WAV files")
    parser.add_argument("--clean", type=Path, help="a noisy WAV file to clean")
    parser.add_argument("--precision", default="full", help="bf16 is faster on some machines")
    parser.add_argument("--output", type=Path, default=ROOT / "output")
    args = parser.parse_args()
    hidden = [256, 256] if args.small else [8192, 4096, 2730, 2048, 1025]
    folder = args.output / ("small" if args.small else "reference")
    folder = folder / args.speech.resolve().name if args.speech else folder
    folder.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {folder}; this needs up to {0.2 if args.small else 4.5} GB of disk.")

    clips, valid_clips, tests = splits(args.speech)
    net = layerwise.Regressor([8192, *hidden, 1025])
    net.metadata["sample_rate"] = rate = soundfile.info(clips[0]).samplerate
    given = {args.clean.stem: read_wav(args.clean, rate)} if args.clean else {}
    # A net would learn a single draw of noise by heart.
    train, valid = dataset(clips, range(5), rate), dataset(valid_clips, rate=rate)
    shared = {"save_every": 2.0, "resume": True, "precision": args.precision}
    net.pretrain(train, valid, algo="layerwise", save_progress=folder / "pretrain.pkl", **shared)
    net.finetune(train, valid, algo="rmsprop", save_progress=folder / "finetune.pkl", **shared)

    if not (folder / "ridge.npy").exists():  # Under another name, so that a kill leaves no half.
        np.save(folder / "partial.npy", ridge(train, valid))
        (folder / "partial.npy").replace(folder / "ridge.npy")
    linear = np.load(folder / "ridge.npy")
    print(f"{'Mean squared error':20}{'ridge':>10}{'the net':>10}")
    for split, clips in tests.items():
        x, y = dataset(clips, rate=rate)
        guesses = x[:] @ linear[:-1] + linear[-1], net.predict(x)
        print(f"{split:20}" + "".join(f"{error(guess, y):10.4f}" for guess in guesses))

    given = given or {
        x.replace(" ", "-"): add_noise(read_wav(y[0], rate), y[0]) for x, y in tests.items()
    }
    for name, noisy in given.items():
        start = time.perf_counter()
        versions = {"noisy": noisy, "cleaned": denoise(net, noisy)}
        speed = len(noisy) / rate / (time.perf_counter() - start)
        logging.getLogger("layerwise").info("Cleaned %s at %.1f times real time.", name, speed)
        for version, samples in versions.items():
            soundfile.write(folder / f"{name}-{version}.wav", samples.clamp(-1, 1).numpy(), rate)
        draw_spectrograms(folder / f"{name}.png", versions, rate)
    print(f"Noisy and cleaned WAV files are in {folder}, with their spectrograms.")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("layerwise").setLevel(logging.INFO)
    with logging_redirect_tqdm():
        main()
