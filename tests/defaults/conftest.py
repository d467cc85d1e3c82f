import numpy as np
import pytest


@pytest.fixture
def prices():
    """A smooth function in everyday units, as training rows and test rows."""
    random = np.random.default_rng(0)
    z = random.normal(size=(900, 4))
    x = z * [1e4, 3, 0.01, 50] + [5e4, 2000, 0, 0]
    y = 3e5 + 5e4 * (z[:, :1] + np.tanh(z[:, 1:2] * z[:, 2:3]) + random.normal(0, 0.1, (900, 1)))
    return (x[:600], y[:600]), (x[600:], y[600:])
