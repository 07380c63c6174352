"""Every private or undocumented name that we use from Transformers, accelerate, PEFT and torch.

Each has a contract in `tests/test_compat.py`. One that only some supported versions have is looked up when it
is needed, and raises `UnsupportedVersion` in the others.
"""

from hf_lowbit.compat.lookup import *  # noqa: F403
from hf_lowbit.compat.pytorch import *  # noqa: F403
from hf_lowbit.compat.transformers_models import *  # noqa: F403
from hf_lowbit.compat.transformers_server import *  # noqa: F403
