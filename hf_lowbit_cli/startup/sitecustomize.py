"""Imports hf_lowbit as soon as a program has imported Transformers.

Python runs this file at its start only under `hf-lowbit run`, which puts this folder on PYTHONPATH.
"""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType


def _register() -> None:
    if find_spec("hf_lowbit") is None:
        print(f"hf-lowbit: warning: hf_lowbit is not installed for {sys.executable}", file=sys.stderr)
    else:
        importlib.import_module("hf_lowbit")


class RegisterAfterTransformers:
    """A finder that leaves the finding to the others."""

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "transformers":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, None, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Python runs only the first on its path, and Debian's, for one, would come after ours."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    spec = find_spec(__name__)
    sys.modules[__name__] = ours
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


try:
    _run_the_hidden_sitecustomize()
finally:
    sys.meta_path.insert(0, RegisterAfterTransformers())
