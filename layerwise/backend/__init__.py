"""All that depends on the device or on torch's internals: modes, products, replay and C kernels."""

from ..system.concurrency import at_fork
from . import openmp

at_fork(openmp.end_threads)
