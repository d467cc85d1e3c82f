"""Random streams, each named by a key, so that none depends on what was drawn before it."""

import hashlib
import json

import numpy as np

Key = tuple[int | str, ...]


def stream(*key: int | str) -> np.random.PCG64:
    """Return the bit generator that belongs to ``key``.

    It is NumPy's, because torch's CPU generator keeps only 32 bits of its seed, and torch's
    generators differ from device to device.
    """
    return np.random.PCG64(int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest(), "big"))


def generator(*key: int | str) -> np.random.Generator:
    """Return a NumPy generator over the stream of ``key``."""
    return np.random.Generator(stream(*key))
