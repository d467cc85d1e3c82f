import subprocess
import sys
import wave
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_speech_example_halves_the_error_and_resumes(tmp_path):
    command = [sys.executable, ROOT / "examples/stft_denoise.py", "--small", "--output", tmp_path]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)
    )
    (row,) = [line for line in first.stdout.splitlines() if line.startswith("same voice")]
    noisy, mean, net = map(float, row.split()[2:])
    assert net < mean / 2 < noisy
    assert second.stdout == first.stdout
    assert "training hid1" in first.stderr
    assert "training hid1" not in second.stderr
    with wave.open(str(tmp_path / "small/same-voice-cleaned.wav")) as cleaned:
        assert cleaned.getnframes() > cleaned.getframerate() == 16000
