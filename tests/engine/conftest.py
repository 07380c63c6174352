import pytest

from hf_lowbit.engine.fused import deferring, fused_layer, step
from hf_lowbit.engine.fused.preparing import Prepared


@pytest.fixture
def fused_steps(monkeypatch):
    """The token count of each layer call that the core has run, alone or in a stack, proofs aside."""
    counts, prepare, run_stack = [], fused_layer.prepare, deferring.run_stack

    def count_layer(*args):
        if isinstance(outcome := prepare(*args), Prepared):
            counts.append(outcome.call.inputs.shape[1])
        return outcome

    def count_stack(plan, inputs, *args, **kwargs):
        if states := run_stack(plan, inputs, *args, **kwargs):
            counts.extend([inputs.shape[1]] * len(plan.programs))
        return states

    monkeypatch.setattr(fused_layer, "prepare", count_layer)
    monkeypatch.setattr(deferring, "run_stack", count_stack)
    return counts


@pytest.fixture
def pauses(monkeypatch):
    """What fused layers have left to code outside the core: "attend" or "delegate" for each time."""
    found = []
    for name in ("attend", "delegate"):
        method = getattr(step._Registers, name)
        monkeypatch.setattr(step._Registers, name, lambda *args, run=method: found.append(run.__name__) or run(*args))
    return found
