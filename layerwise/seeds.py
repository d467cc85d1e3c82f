"""Random streams, each named by a key, so that none depends on what was drawn before it."""

import hashlib
import json

import numpy as np

Key = tuple[int | str, ...]


def stream(*key: int | str) -> np.random.PCG64:
    """The bits that belong to ``key``.

    NumPy draws them, because torch's CPU generator keeps only 32 bits of its seed, and its
    generators differ from device to device.
    """
    return np.random.PCG64(int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest(), "big"))


def generator(*key: int | str) -> np.random.Generator:
    return np.random.Generator(stream(*key))
