"""Compiles C into shared libraries, and keeps those in a folder that is private to the user.

A library's name has two hashes: one of its source, flags and CPU, and one of its own bytes.
So a library that is damaged, or was built for another CPU, is never loaded. Each is put in place by
an atomic rename, so two processes can safely build the same one at once.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ...system import locks
from .templates import BuildError

_VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mfma"],
}
_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
_MAX_SECONDS = 120
_CPU_INFO = Path("/proc/cpuinfo")
# The lines of that file that say which instructions a core has: on x86, ARM, POWER and RISC-V.
_CPU_FIELDS = "model name", "flags", "CPU implementer", "CPU part", "Features", "cpu", "isa"
_BUILD_PREFIX = "layerwise-build-"
_ADVICE = {
    "darwin": "Install Apple's with xcode-select --install",
    "win32": "Install Clang for MinGW-w64 (llvm-mingw) and put it on the PATH",
}.get(sys.platform, "Install gcc or clang")


def load(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Return the library of this C source, from the cache or newly compiled.

    It is built for the vector instructions that torch uses on this CPU.
    """
    flags = [*flags, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())]
    target = sys.platform, platform.machine(), _cpu(), os.environ.get("CC")
    key = _hash(repr((source, flags, target)).encode())
    with contextlib.suppress(OSError, RuntimeError):  # If the cache fails, build without it.
        _remove_abandoned_builds(folder := _private_cache())
        return _open(_find(folder, key) or _build(source, flags, folder, key))
    try:
        _remove_abandoned_builds(parent := Path(tempfile.gettempdir()))
        with _build_folder(parent) as folder:
            return _open(_build(source, flags, folder, key))
    except OSError as error:
        raise BuildError(
            f"its library cannot be written or loaded ({error}). Set LAYERWISE_CACHE_DIR to a "
            "folder of your own"
        ) from error


def discard(library: ctypes.CDLL) -> None:
    """Delete a library from the cache."""
    with contextlib.suppress(OSError):
        os.unlink(library._name)


@functools.cache
def _cpu() -> str:
    """Describe the CPU. A compiler can target it unasked, or through ``-mcpu=native`` in ``CC``."""
    with contextlib.suppress(OSError):
        lines = set(_CPU_INFO.read_text("latin1").splitlines())
        return "\n".join(sorted(x for x in lines if x.partition(":")[0].strip() in _CPU_FIELDS))
    return platform.node()  # Elsewhere, each machine keeps libraries of its own.


def is_amd() -> bool:
    return "AMD" in (platform.processor() if sys.platform == "win32" else _cpu())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _name(key: str, content: bytes) -> str:
    return f"{key}-{_hash(key.encode() + content)}{_SUFFIX}"


def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _private_cache() -> Path:
    """Return the cache folder. Raises ``PermissionError`` if other users can write to it."""
    given = os.environ.get("LAYERWISE_CACHE_DIR")
    folder = Path(given or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "layerwise"))
    folder = folder.expanduser().resolve()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if hasattr(os, "geteuid") and (found.st_uid != os.geteuid() or found.st_mode & 0o022):
        raise PermissionError(f"others could put code into {folder}")
    return folder


def _find(folder: Path, key: str) -> Path | None:
    """Return the cached library for ``key`` whose bytes match its name, if there is one."""
    paths = sorted(folder.glob(f"{key}-*"))
    return next((path for path in paths if path.name == _name(key, path.read_bytes())), None)


def _build(source: str, flags: Sequence[str], folder: Path, key: str) -> Path:
    command = [*_compiler(), "-shared", "-fPIC", *flags, "kernel.c", "-o", f"kernel{_SUFFIX}"]
    with _build_folder(folder) as build:
        (build / "kernel.c").write_text(source, "utf-8")
        _run_in(str(build), command)
        built = build / f"kernel{_SUFFIX}"
        if not built.exists():
            raise BuildError(f"the C compiler {command[0]} wrote no library. {_ADVICE}")
        return built.replace(folder / _name(key, built.read_bytes()))


def _compiler() -> list[str]:
    """Return the command that starts the C compiler: ``CC``, or else one on the PATH."""
    given = os.environ.get("CC", "").strip()
    if not given:
        commands = [["clang"]] if sys.platform == "win32" else [["cc"], ["gcc"], ["clang"]]
    else:
        try:
            commands = [[given] if shutil.which(given) else shlex.split(given)]
        except ValueError as error:
            raise BuildError(f"CC={given!r} is no command ({error}). Correct it") from error
    for name, *arguments in commands:
        if (path := shutil.which(name)) and not _is_apples_stub(path):
            return [os.path.abspath(path), *arguments]
    where = f"at CC={given!r}" if given else "on the PATH"
    raise BuildError(f"there is no C compiler {where}. {_ADVICE}, or name one in CC")


def _is_apples_stub(path: str) -> bool:
    """Return whether ``path`` only opens a dialog that offers to install Apple's tools."""
    if sys.platform != "darwin" or not path.startswith("/usr/bin/"):
        return False
    return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode != 0


def run(command: list[str], input: bytes = b"", **options: Any) -> bytes:
    """Run a compiler, and return its output.

    It gets a session of its own. Otherwise a Ctrl-C that this process handles would kill it, and
    the eager rule would run from then on.
    """
    options |= {"capture_output": True, "timeout": _MAX_SECONDS, "start_new_session": True}
    output: bytes = subprocess.run(command, input=input, check=True, **options).stdout
    return output


def complaint(error: Exception) -> str:
    """Return the start of what a failed compiler said, or else the kind of the error."""
    said = getattr(error, "stderr", None) or b""
    return said.decode(errors="replace").strip()[:200] or type(error).__name__


def _run_in(folder: str, command: list[str]) -> None:
    try:
        run(command, cwd=folder, env=os.environ | {"TMPDIR": folder})
    except (OSError, subprocess.SubprocessError) as error:
        output = complaint(error)
        raise BuildError(
            f"the C compiler {command[0]} failed ({output!r}). {_ADVICE}, or name one in CC"
        ) from error


@contextlib.contextmanager
def _build_folder(parent: Path) -> Iterator[Path]:
    """Yield a new, private folder, and delete it afterwards."""
    with locks.temporary_path(parent, _BUILD_PREFIX) as folder:
        folder.mkdir(0o700)
        yield folder


def _remove_abandoned_builds(parent: Path) -> None:
    """Delete the build folders of processes that were killed."""
    locks.remove_abandoned(parent, _BUILD_PREFIX, 2 * _MAX_SECONDS)
