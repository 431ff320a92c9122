"""A CUDA process that needs no toolkit, only the standard library.

It is the agent's canary, and each of `verify`'s clients. Each input line is a command and its
numbers. Each answer is CUDA's result, then a number.
"""

import contextlib
import ctypes
import os
import select
import sys
import threading
import time
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_float,
    c_int,
    c_size_t,
    c_ubyte,
    c_uint,
    c_uint64,
    c_ushort,
    c_void_p,
)
from typing import Any

MIB = 1 << 20
OUT_OF_MEMORY = 2
MULTIPROCESSOR_COUNT = 16
ATTACH_GLOBAL = 1

# The parameters are those of cuda.h. A CUdevice is an int, and a CUdeviceptr has 64 bits.
_HANDLE = c_void_p
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(_HANDLE), c_int],
    "cuCtxSetCurrent": [_HANDLE],
    "cuCtxSynchronize": [],
    "cuMemGetInfo_v2": [POINTER(c_size_t), POINTER(c_size_t)],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemAllocManaged": [POINTER(c_uint64), c_size_t, c_uint],
    "cuMemsetD8_v2": [c_uint64, c_ubyte, c_size_t],
    "cuMemsetD16_v2": [c_uint64, c_ushort, c_size_t],
    "cuMemcpyDtoH_v2": [c_void_p, c_uint64, c_size_t],
    "cuModuleLoadData": [POINTER(_HANDLE), c_char_p],
    "cuModuleGetFunction": [POINTER(_HANDLE), _HANDLE, c_char_p],
    "cuLaunchKernel": [_HANDLE, *[c_uint] * 7, _HANDLE, POINTER(c_void_p), POINTER(c_void_p)],
    "cuEventCreate": [POINTER(_HANDLE), c_uint],
    "cuEventRecord": [_HANDLE, _HANDLE],
    "cuEventElapsedTime": [POINTER(c_float), _HANDLE, _HANDLE],
}

CUBLAS_NAMES = ("libcublas.so.13", "libcublas.so.12", "libcublas.so.11")
BF16, COMPUTE_32F, DEFAULT_ALGORITHM = 14, 68, -1  # as cublas_api.h numbers them
SIDE = 4096  # of the matrices
HALF, QUARTER, PRODUCT = 0x3F00, 0x3E80, 0x4400  # in BF16; each result is exactly 512

THREADS = 256  # in a block
ROUNDS = 100_000
MULTIPLIER = 1664525
INCREMENT = 1013904223
# Each thread steps a random number generator from its own index, and stores the result. That
# occupies SMs and hardly touches memory. The driver compiles it for any GPU from Volta on.
PTX = f"""
.version 6.0
.target sm_70
.address_size 64

.visible .entry work(.param .u64 results, .param .u32 rounds)
{{
    .reg .pred %more;
    .reg .u32 %index, %value, %left;
    .reg .u64 %address;

    ld.param.u64 %address, [results];
    ld.param.u32 %left, [rounds];
    mov.u32 %index, %tid.x;
    mov.u32 %value, %index;
again:
    mad.lo.u32 %value, %value, {MULTIPLIER}, {INCREMENT};
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra again;
    cvta.to.global.u64 %address, %address;
    mad.wide.u32 %address, %index, 4, %address;
    st.global.u32 [%address], %value;
    ret;
}}
"""


class Failure(Exception):
    """A CUDA call returned the error number in `args`."""


class Cuda:
    """Each public method is one command of the script."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._held = 0
        self._kernel = c_void_p()
        self._results = c_uint64()
        self._busy_blocks = 0
        self._last_kernel_at = 0.0
        self._longest_gap = 0.0
        self._failure: Failure | None = None

    def become(self, uid: int) -> int:
        os.setuid(uid)
        return uid

    def tether(self) -> int:
        """End with whoever gives the commands, even while a call hangs."""
        threading.Thread(target=_exit_at_hang_up, daemon=True).start()
        return 0

    def exit(self) -> int:
        sys.exit()

    def start(self) -> int:
        """Make a context, and return the number of SMs that this process sees."""
        device = c_int()
        context = c_void_p()
        sms = c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxSetCurrent", context)
        self._call("cuDeviceGetAttribute", byref(sms), MULTIPROCESSOR_COUNT, device)
        return sms.value

    def free(self) -> int:
        """Return the MiB that CUDA says are free, which under MPS is what a limit leaves."""
        free, total = c_size_t(), c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value // MIB

    def allocate(self, mib: int) -> int:
        """Allocate without writing, so that no work is in flight if this process is killed."""
        self._call("cuMemAlloc_v2", byref(c_uint64()), mib * MIB)
        return mib

    def fill(self, most: int) -> int:
        """Allocate, and return the MiB held at out-of-memory or at `most`."""
        for step in (64, 2):
            try:
                while self._held + step <= most:
                    self._take("cuMemAlloc_v2", step)
                    self._held += step
            except Failure as failure:
                if failure.args != (OUT_OF_MEMORY,):
                    raise
        return self._held

    def manage(self, mib: int) -> int:
        self._take("cuMemAllocManaged", mib, ATTACH_GLOBAL)
        return mib

    def load(self) -> int:
        """Load the kernel and run it once. Return 1 if it computed the right value, else 0."""
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), PTX.encode())
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"work")
        self._call("cuMemAlloc_v2", byref(self._results), 4 * THREADS)
        self._launch(1)
        found = (c_uint * THREADS)()
        self._call("cuMemcpyDtoH_v2", found, self._results, 4 * THREADS)
        expected = THREADS - 1
        for _ in range(ROUNDS):
            expected = (expected * MULTIPLIER + INCREMENT) & 0xFFFFFFFF
        return int(found[-1] == expected)

    def measure(self, blocks: int, launches: int) -> int:
        """Return the microseconds that some kernels take by the GPU's clock, waits included."""
        began = c_void_p()
        ended = c_void_p()
        milliseconds = c_float()
        self._call("cuEventCreate", byref(began), 0)
        self._call("cuEventCreate", byref(ended), 0)
        self._call("cuEventRecord", began, None)
        for _ in range(launches):
            self._launch(blocks)
        self._call("cuEventRecord", ended, None)
        self._call("cuCtxSynchronize")
        self._call("cuEventElapsedTime", byref(milliseconds), began, ended)
        return round(milliseconds.value * 1000)

    def multiply(self) -> int:
        """Multiply two BF16 matrices with cuBLAS, and return how many results are wrong."""
        cublas = _load_cublas()
        handle = c_void_p()
        a, b, c = matrices = c_uint64(), c_uint64(), c_uint64()
        for matrix, value in zip(matrices, (HALF, QUARTER, 0), strict=True):
            self._call("cuMemAlloc_v2", byref(matrix), 2 * SIDE * SIDE)
            self._call("cuMemsetD16_v2", matrix, value, SIDE * SIDE)
        inputs = byref(c_float(1)), a, BF16, SIDE, b, BF16, SIDE
        output = byref(c_float(0)), c, BF16, SIDE
        if status := cublas.cublasCreate_v2(byref(handle)) or cublas.cublasGemmEx(
            handle, 0, 0, SIDE, SIDE, SIDE, *inputs, *output, COMPUTE_32F, DEFAULT_ALGORITHM
        ):
            sys.exit(f"cuBLAS returned status {status}, as it does on a card without BF16")
        self._call("cuCtxSynchronize")
        results = (c_ushort * (SIDE * SIDE))()
        self._call("cuMemcpyDtoH_v2", results, c, 2 * SIDE * SIDE)
        return len(results) - bytes(results).count(PRODUCT.to_bytes(2, sys.byteorder))

    def work(self, blocks: int) -> int:
        """Run one kernel after another from now on, whenever no command is waiting."""
        self._busy_blocks = blocks
        self._last_kernel_at = time.monotonic()
        self._run_one()
        return blocks

    def rest(self) -> int:
        """End `work`, and return the most microseconds that passed between two kernels' ends."""
        if self._failure:
            raise self._failure
        self._run_one()
        self._busy_blocks = 0
        return round(self._longest_gap * 1e6)

    def _work_until_input(self) -> None:
        try:
            while self._busy_blocks and not select.select([sys.stdin], [], [], 0)[0]:
                self._run_one()
        except Failure as failure:
            self._busy_blocks = 0
            self._failure = failure

    def _run_one(self) -> None:
        self._launch(self._busy_blocks)
        self._call("cuCtxSynchronize")
        now = time.monotonic()
        self._longest_gap = max(self._longest_gap, now - self._last_kernel_at)
        self._last_kernel_at = now

    def _launch(self, blocks: int) -> None:
        rounds = c_uint(ROUNDS)
        parameters = (c_void_p * 2)(ctypes.addressof(self._results), ctypes.addressof(rounds))
        shape = blocks, 1, 1, THREADS, 1, 1
        self._call("cuLaunchKernel", self._kernel, *shape, 0, None, parameters, None)

    def _take(self, function: str, mib: int, *flags: int) -> None:
        """Allocate memory and write to it on the GPU, so that it is really there."""
        pointer = c_uint64()
        self._call(function, byref(pointer), mib * MIB, *flags)
        self._call("cuMemsetD8_v2", pointer, 1, mib * MIB)
        self._call("cuCtxSynchronize")

    def _call(self, name: str, *arguments: object) -> None:
        function = self._library[name]
        function.argtypes = SIGNATURES[name]
        if result := function(*arguments):
            raise Failure(result)


def _exit_at_hang_up() -> None:
    watch = select.poll()
    watch.register(sys.stdin, select.POLLHUP)
    watch.poll()
    os._exit(1)


def _load_cublas() -> ctypes.CDLL:
    for name in CUBLAS_NAMES:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    sys.exit("cuBLAS is not on the library path")


def main() -> None:
    try:
        cuda = Cuda()
    except OSError as error:
        sys.exit(str(error))
    for line in sys.stdin:
        command, *numbers = line.split()
        try:
            print(0, getattr(cuda, command)(*map(int, numbers)), flush=True)
        except Failure as failure:
            print(failure.args[0], 0, flush=True)
        cuda._work_until_input()


if __name__ == "__main__":
    main()
