"""What the commands do. Their arguments are in `hf_lowbit_cli`, which starts without importing this package."""

from hf_lowbit_cli import main

__all__ = ["main"]
