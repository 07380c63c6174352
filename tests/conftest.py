import os

import pytest
import torch

# Triton reads this once, and Transformers imports Triton.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import transformers

from hf_lowbit.backends import native

transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    """The builds take minutes, so they start first, and the other worker takes the short tests meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_builds.py")


@pytest.fixture(params=native.instruction_sets() or ["the core did not load"])
def instruction_set(request):
    """Runs a test on each set of kernels that this processor has. It fails, not skips, without the core."""
    native.use_instruction_set(request.param)
    yield request.param
    native.use_instruction_set(native.instruction_sets()[0])
