"""Processes with torchrun's environment, on loopback, that stay for many calls."""

import os
import socket
import warnings
from concurrent.futures import ProcessPoolExecutor

import layerwise

SECONDS = 90


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_worker(rank, size, port, start):
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update(
        {name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1"
    )
    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    if start:
        start()


class WorkerPool:
    def __init__(self, context, size, start=None):
        port = free_port()
        self._pools = [
            ProcessPoolExecutor(1, context, start_worker, (rank, size, port, start))
            for rank in range(size)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pool in self._pools:
            for process in list(pool._processes.values()):  # One that hangs would never leave.
                process.kill()
            pool.shutdown()

    def _start(self, function, args, keywords):
        return [
            pool.submit(function, rank, *args, **keywords) for rank, pool in enumerate(self._pools)
        ]

    def results(self, function, *args, **keywords):
        """What ``function(rank, *args)`` returns in each process."""
        return [call.result(SECONDS) for call in self._start(function, args, keywords)]

    def errors(self, function, *args, **keywords):
        return [call.exception(SECONDS) for call in self._start(function, args, keywords)]
