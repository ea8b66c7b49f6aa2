"""Source to machine code, by NVRTC itself: CuPy would flush denormals, and needs a GPU to compile."""

import functools
from importlib import resources
from typing import Any

from .driver import CudaUnavailableError

# Without fused multiply-add, an op gives the same bits whether or not it is fused with its neighbours.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

INSTALL_HINT = 'run `pip install ".[cuda12]"`, or `pip install ".[cuda13]"` for a CUDA 13 driver'


class CompileError(RuntimeError):
    """NVRTC refused a kernel."""


@functools.cache
def _headers() -> dict[bytes, bytes]:
    files = resources.files(__package__).joinpath("include").iterdir()
    return {file.name.encode(): file.read_bytes() for file in files if file.name.endswith(".cuh")}


class Compiler:
    """Compiles for one compute capability, such as 90 for sm_90."""

    def __init__(self, capability: int) -> None:
        try:
            from cuda.bindings import nvrtc

            supported = self._checked(nvrtc.nvrtcGetSupportedArchs())
        except (ImportError, RuntimeError, OSError) as error:
            raise CudaUnavailableError(f"NVRTC cannot be loaded ({error}); {INSTALL_HINT}") from error
        self._nvrtc = nvrtc
        older = [known for known in supported if known <= capability]
        if not older:
            raise CudaUnavailableError(
                f"the GPU has compute capability {capability / 10}, but this NVRTC needs "
                f"{min(supported) / 10} or more; CUDA 12 supports older GPUs than CUDA 13 does"
            )
        # For a GPU newer than NVRTC, the driver translates the PTX of the newest one that NVRTC knows.
        self._native = capability in supported
        self._target = f"sm_{capability}" if self._native else f"compute_{max(older)}"

    def compile(self, source: str) -> bytes:
        """An image that the CUDA driver can load."""
        nvrtc, headers = self._nvrtc, _headers()
        options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={self._target}")]
        program = self._checked(
            nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", len(headers), [*headers.values()], [*headers])
        )
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = self._fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                raise CompileError(f"{status.name}: {log[:-1].decode(errors='replace').strip()}")
            if self._native:
                return self._fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            return self._fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _fetch(self, program: Any, get_size: Any, get_data: Any) -> bytes:
        data = bytearray(self._checked(get_size(program)))
        self._checked(get_data(program, data))
        return bytes(data)

    @staticmethod
    def _checked(reply: tuple[Any, ...]) -> Any:
        """The bindings return a status and then the result, if there is one."""
        if reply[0]:
            raise CompileError(reply[0].name)
        return reply[-1]
