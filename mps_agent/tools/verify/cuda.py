"""This script is a CUDA process that needs no toolkit, only the standard library.

Each input line is a command and its numbers. Each answer is CUDA's result, then a number.
"""

import ctypes
import os
import sys
from ctypes import byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p

MIB = 1 << 20
OUT_OF_MEMORY = 2
MULTIPROCESSOR_COUNT = 16
ATTACH_GLOBAL = 1


class Failure(Exception):
    """A CUDA call returned the error number in `args`."""


class Cuda:
    """Each public method is one command of the script."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._held = 0

    def become(self, uid: int) -> int:
        os.setuid(uid)
        return uid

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

    def _take(self, function: str, mib: int, *flags: int) -> None:
        """Allocate memory and write to it on the GPU, so that it is really there."""
        pointer = c_uint64()
        size = c_size_t(mib * MIB)
        self._call(function, byref(pointer), size, *flags)
        self._call("cuMemsetD8_v2", pointer, c_ubyte(1), size)
        self._call("cuCtxSynchronize")

    def _call(self, function: str, *arguments: object) -> None:
        if result := self._library[function](*arguments):
            raise Failure(result)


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


if __name__ == "__main__":
    main()
