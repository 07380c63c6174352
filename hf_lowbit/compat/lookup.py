"""Finds a private name, or says which version of which package lacks it."""

import importlib
import operator
from typing import Any


class UnsupportedVersion(RuntimeError):
    """Not an `AttributeError`, which `getattr` with a default would swallow."""


def lacks(package: str, name: str, feature: str = "hf_lowbit") -> UnsupportedVersion:
    version = importlib.import_module(package).__version__
    return UnsupportedVersion(
        f"{feature} needs `{name}`, which {package} {version} does not have. "
        f"Upgrade hf_lowbit, or install another version of {package}"
    )


def find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        raise lacks(module.partition(".")[0], f"{module}.{name}") from None
