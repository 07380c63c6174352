import copy

from torch import nn

from hf_lowbit import compat_saving


def test_a_state_dict_hook_is_removed_from_a_copy_and_no_other_with_it():
    calls, layer = [], nn.Linear(1, 1)
    hooks = [lambda *arguments: calls.append("first"), lambda *arguments: calls.append("second")]
    for hook in hooks:
        layer.register_state_dict_pre_hook(hook)
    compat_saving.remove_state_dict_pre_hook(twin := copy.deepcopy(layer), hooks[0])
    twin.state_dict()
    assert calls == ["second"]
