"""Remove noise from speech: pretrain and finetune a wide net on log-magnitude spectra.

Stop it at any moment and run it again: it resumes. It writes only into the output folder.
"""

import argparse
import importlib.util
import logging
import wave
from pathlib import Path

import numpy as np
import torch
from tqdm.contrib.logging import logging_redirect_tqdm

import layerwise

ROOT = Path(__file__).resolve().parents[1]
FRAME, HOP, CONTEXT = 2048, 256, 8
WINDOW = torch.hann_window(FRAME)
SIGNAL_TO_NOISE_DB = 0
RIDGE_STRENGTHS = 3e3, 1e4, 3e4


def read_wav(path):
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32)
    return torch.from_numpy(samples * (0.05 / samples.std()))  # Every clip equally loud.


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((samples.clamp(-1, 1).numpy() * 32767).astype("<i2").tobytes())


def add_noise(clean, path, draw=0):
    random = np.random.default_rng([*path.name.encode(), *[draw] * bool(draw)])
    noise = torch.from_numpy(random.standard_normal(len(clean), np.float32))
    return clean + noise * 0.05 * 10 ** (-SIGNAL_TO_NOISE_DB / 20)


def stft(samples):
    return torch.stft(samples, FRAME, HOP, window=WINDOW, return_complex=True).T


def log_magnitudes(samples):
    return stft(samples).abs().log1p().numpy()


def contexts(recordings):
    """For each frame, the 8 around it, less their top bin: 8192 values. Each is stored once."""
    ends = (CONTEXT // 2, CONTEXT // 2 - 1), (0, 0)
    padded = [np.pad(frames[:, :-1], ends, "edge") for frames in recordings]
    is_inside = [np.arange(len(frames)) <= len(frames) - CONTEXT for frames in padded]
    windows = layerwise.windows(np.concatenate(padded), CONTEXT)
    return layerwise.rows(windows, np.flatnonzero(np.concatenate(is_inside)))


def dataset(clips, draws=(0,)):
    """The noisy contexts and their clean frames, once for each of these draws of noise."""
    pairs = [(read_wav(clip), clip) for clip in clips]
    noisy = [log_magnitudes(add_noise(*pair, draw)) for draw in draws for pair in pairs]
    clean = np.concatenate([log_magnitudes(samples) for samples, _ in pairs])
    return contexts(noisy), layerwise.rows(clean, np.tile(np.arange(len(clean)), len(draws)))


def splits():
    """The clips to train on, to validate on, and to test on."""
    russian, english = (
        sorted((ROOT / "data" / "speech" / name).glob("*.wav")) for name in ("russian", "english")
    )
    return russian[:9], russian[9:10], {"same voice": russian[10:], "other voice": english}


def error(guess, clean):
    return np.mean((guess - clean[:]) ** 2)


def ridge(train, valid):
    """The weights and bias of a linear model, whose penalty is chosen on the validation clip."""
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
    return min(models, key=lambda model: error(linear(model, valid[0]), valid[1]))


def linear(model, x):
    return x[:] @ model[:-1] + model[-1]


def denoise(net, noisy):
    """The predicted magnitudes, with the noisy phases."""
    magnitudes = (
        torch.from_numpy(net.predict(contexts([log_magnitudes(noisy)]))).expm1().clamp(min=0)
    )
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
    print(f"Writing to {folder}; this needs up to {0.2 if args.small else 4.5} GB of disk.")

    clips, valid_clips, tests = splits()
    train = dataset(clips, draws=range(5))  # A net would learn a single draw of noise by heart.
    valid, net = dataset(valid_clips), layerwise.Regressor([8192, *hidden, 1025])
    saving = {"save_every": 2.0, "resume": True}
    net.pretrain(train, valid, algo="layerwise", save_progress=folder / "pretrain.pkl", **saving)
    net.finetune(train, valid, algo="rmsprop", save_progress=folder / "finetune.pkl", **saving)

    if not (folder / "ridge.npy").exists():  # Under another name, so that a kill leaves no half.
        np.save(folder / "partial.npy", ridge(train, valid))
        (folder / "partial.npy").replace(folder / "ridge.npy")
    model, mean = np.load(folder / "ridge.npy"), dataset(clips)[1][:].mean(axis=0)
    columns = "noisy input", "the mean", "ridge", "the net"
    print(f"{'Mean squared error':20}" + "".join(f"{column:>14}" for column in columns))
    for split, clips in tests.items():
        x, y = dataset(clips)
        noisy = np.concatenate([log_magnitudes(add_noise(read_wav(clip), clip)) for clip in clips])
        guesses = noisy, mean, linear(model, x), net.predict(x)
        print(f"{split:20}" + "".join(f"{error(guess, y):14.4f}" for guess in guesses))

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
