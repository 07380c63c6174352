"""Answers BitBLAS's device query in a process that has no GPU."""

import os
import sys

A100 = dict(
    exist=True, warp_size=32, compute_version="8.0", multi_processor_count=108, max_shared_memory_per_block=49152
)


class DescribeDevice:
    """BitBLAS imports its own TVM, then TileLang, and asks about the device only after that."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "tilelang":
            for attribute, value in A100.items():
                setattr(sys.modules["tvm"].runtime.Device, attribute, value)
        # Tuning also runs each candidate on the device to time it.
        if name == "bitblas.module" and os.environ.get("PRETEND_TIMING"):
            sys.modules["bitblas.tl.tuner"].CompileResult.profile = lambda self, **options: 1.0


sys.meta_path.insert(0, DescribeDevice)
