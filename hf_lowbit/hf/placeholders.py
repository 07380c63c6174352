"""Holds loaded float tensors to what the empty model declared.

Under a quantizer, Transformers 5.17 checks no shapes, and leaves a renamed tensor in the dtype of its file.
"""

from torch import nn
from transformers import PreTrainedModel

from hf_lowbit.methods.packing import loaded_dtype


class Placeholders:
    def __init__(self, empty_model: PreTrainedModel) -> None:
        floats = [
            (name, p) for name, p in empty_model.named_parameters(remove_duplicate=False) if p.is_floating_point()
        ]
        # Tying may resize a module's tensors on purpose.
        tied = {name.rpartition(".")[0] for name in empty_model.all_tied_weights_keys}
        self.shapes = {name: tensor.shape for name, tensor in floats if name.rpartition(".")[0] not in tied}
        self.dtypes = {name: loaded_dtype(empty_model, name, tensor) for name, tensor in floats}

    def enforce(self, model: PreTrainedModel) -> None:
        for name, tensor in model.named_parameters():
            shape, dtype = self.shapes.get(name, tensor.shape), self.dtypes.get(name, tensor.dtype)
            if tensor.shape != shape:
                raise ValueError(
                    f"{name} in the checkpoint {model.config.name_or_path} disagrees with config.json: its shape is "
                    f"{list(tensor.shape)}, where {list(shape)} is expected"
                )
            if tensor.dtype != dtype and type(tensor) is nn.Parameter:
                tensor.data = tensor.data.to(dtype)
