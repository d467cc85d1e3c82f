"""A program that compiles CUDA C from its standard input, and writes the machine code.

Its arguments are the path of NVRTC and the architecture. It imports only the standard library.
"""

import ctypes
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path


def _compiled(library: Path, architecture: str, text: bytes) -> bytes:
    # NVRTC opens its builtins by name alone, so they have to be loaded already.
    for path in library.parent.glob("*nvrtc-builtins*"):
        if path.suffix not in (".a", ".lib"):
            ctypes.CDLL(str(path))
    nvrtc, program, size = ctypes.CDLL(str(library)), c_void_p(), c_size_t()
    # Without fused multiply-add, every variant of a formula rounds the same way, and as on the CPU.
    options = f"--gpu-architecture={architecture}".encode(), b"--fmad=false"
    if nvrtc.nvrtcCreateProgram(byref(program), text, b"cuda.cu", 0, None, None):
        sys.exit("it could not start")
    if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
        nvrtc.nvrtcGetProgramLogSize(program, byref(size))
        nvrtc.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
        sys.exit(log.value.decode(errors="replace"))
    nvrtc.nvrtcGetCUBINSize(program, byref(size))
    nvrtc.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
    return cubin.raw


if __name__ == "__main__":
    sys.stdout.buffer.write(_compiled(Path(sys.argv[1]), sys.argv[2], sys.stdin.buffer.read()))
