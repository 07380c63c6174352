"""Every private or undocumented name that we use from Transformers, accelerate, PEFT and torch.

Each has a contract in `tests/test_compat.py`. Where the installed version lacks one, a fast path steps aside, and
anything else raises `UnsupportedVersion` when it is used.
"""

from hf_lowbit.compat.lookup import *  # noqa: F403
from hf_lowbit.compat.pytorch import *  # noqa: F403
from hf_lowbit.compat.transformers_models import *  # noqa: F403
