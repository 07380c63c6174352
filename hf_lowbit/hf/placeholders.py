"""Holds loaded float tensors to what the empty model declared.

Under a quantizer, Transformers 5.17 checks no shapes, and leaves a renamed tensor in the dtype of its file.
"""

from torch import nn
from transformers import PreTrainedModel

from hf_lowbit.recipe.footprint import loaded_dtype


class Placeholders:
    def __init__(self, empty_model: PreTrainedModel) -> None:
        # Tying may resize a module's tensors on purpose.
        tied = {name.rpartition(".")[0] for name in empty_model.all_tied_weights_keys}
        self.expected = {
            name: (tensor.shape, loaded_dtype(empty_model, name, tensor))
            for name, tensor in empty_model.named_parameters(remove_duplicate=False)
            if tensor.is_floating_point() and name.rpartition(".")[0] not in tied
        }

    def enforce(self, model: PreTrainedModel) -> None:
        for name, tensor in model.named_parameters():
            shape, dtype = self.expected.get(name, (tensor.shape, tensor.dtype))
            if tensor.shape != shape:
                raise ValueError(
                    f"{name} in the checkpoint {model.config.name_or_path} disagrees with config.json: its shape is "
                    f"{list(tensor.shape)}, where {list(shape)} is expected"
                )
            if tensor.dtype != dtype and type(tensor) is nn.Parameter:
                tensor.data = tensor.data.to(dtype)
