"""The parents of a module, which torch does not keep. Nothing here keeps a module alive or enters its pickle."""

import weakref

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_parents = WeakIdKeyDictionary()


def parents_of(module: nn.Module) -> list[nn.Module]:
    """Those that were noted and are alive. One may since have let go of the module."""
    return [parent for reference in _parents.get(module, ()) if (parent := reference()) is not None]


def note_parent(parent: nn.Module, child: nn.Module) -> None:
    others = [other for other in parents_of(child) if other is not parent]
    _parents[child] = [*map(weakref.ref, [parent, *others])]


def with_ancestors(*modules: nn.Module) -> list[nn.Module]:
    found, pending = {}, list(modules)
    while pending:
        if id(module := pending.pop()) not in found:
            found[id(module)] = module
            pending += parents_of(module)
    return list(found.values())
