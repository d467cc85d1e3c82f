"""Code that depends on the device or on torch's internals, including the C and CUDA kernels."""

from ..system.concurrency import at_fork
from . import openmp

at_fork(openmp.end_threads)
