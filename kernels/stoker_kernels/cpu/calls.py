"""How an operation reaches the C code, or the reference."""

from collections.abc import Callable

from stoker_kernels.interface import Kernels
from stoker_kernels.reference import ReferenceKernels

Operation = Callable[[bytes], int]
_OUT_OF_MEMORY = 1  # as in csrc


class Caller:
    def call(self, operation: Operation, arguments: bytes) -> None:
        if status := operation(arguments):
            if status == _OUT_OF_MEMORY:
                raise MemoryError("no memory for a kernel's scratch space")
            raise IndexError("a slot or an attention batch points outside the query, its block tables or the cache")

    def fall_back(self) -> Kernels:
        return ReferenceKernels()
