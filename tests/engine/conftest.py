import pytest

from hf_lowbit.engine import fused_layer, step


@pytest.fixture
def fused_steps(monkeypatch):
    """The token count of each layer call that the core has run, proofs aside."""
    counts, fused = [], fused_layer.FusedLayer._fused

    def counted(layer, arguments):
        outcome = fused(layer, arguments)
        if outcome is not None and not isinstance(outcome, str):
            counts.append(outcome.shape[1])
        return outcome

    monkeypatch.setattr(fused_layer.FusedLayer, "_fused", counted)
    return counts


@pytest.fixture
def pauses(monkeypatch):
    """What fused layers have left to code outside the core: "attend" or "delegate" for each time."""
    found = []
    for name in ("attend", "delegate"):
        method = getattr(step._Registers, name)
        monkeypatch.setattr(step._Registers, name, lambda *args, run=method: found.append(run.__name__) or run(*args))
    return found
