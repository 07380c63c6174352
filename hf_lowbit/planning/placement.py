"""Where a model of a known size runs on a machine."""

from collections.abc import Mapping
from typing import NamedTuple

from transformers import PreTrainedModel

from hf_lowbit.nn.model_config import layer_values
from hf_lowbit.planning.capacity import USABLE_SHARE, share_per_rank
from hf_lowbit.planning.machine.hardware import Hardware
from hf_lowbit.planning.workload import Workload
from hf_lowbit.text.sizes import format_size

PARALLELISMS = ("none", "data", "tensor", "device_map", "offload")


class Placement(NamedTuple):
    parallelism: str
    largest_batch: int
    """For each copy of the model."""
    reason: str

    @property
    def fits(self) -> bool:
        return self.parallelism != "offload"


def total_room(hardware: Hardware) -> int:
    """What a model may take without offloading."""
    return int(USABLE_SHARE * (sum(gpu.memory for gpu in hardware.gpus) or hardware.memory))


def _splits_evenly(model: PreTrainedModel, ranks: int) -> bool:
    text = model.config.get_text_config(decoder=True)
    heads = layer_values(text, "num_attention_heads") + layer_values(text, "num_key_value_heads")
    return bool(model.tp_plan) and all(count % ranks == 0 for count in heads)


def place(
    model: PreTrainedModel,
    hardware: Hardware,
    sizes: Mapping[str, int],
    load_peak: int,
    workload: Workload,
    batch_size: int,
) -> Placement:
    """The simplest arrangement that holds the weights and this batch."""
    weights, count = sum(sizes.values()), len(hardware.gpus)
    room, sequence = total_room(hardware), max(workload.bytes_for(1), 1)

    def batch_within(memory: float, share: float = 1.0, per_sequence: float = sequence) -> int:
        return 0 if load_peak * share > memory else max(int((memory - weights * share) // per_sequence), 0)

    options = []
    if count > 1:
        smallest = USABLE_SHARE * min(gpu.memory for gpu in hardware.gpus)
        first = USABLE_SHARE * hardware.gpus[0].memory
        options.append(Placement("data", batch_within(smallest), f"it fits one GPU, so run a copy on each of {count}"))
        options.append(Placement("none", batch_within(first), "it fits the first GPU"))
        why_not = (
            f"its attention heads do not split {count} ways" if model.tp_plan else "it has no tensor-parallel plan"
        )
        if _splits_evenly(model, count):
            per_rank = workload.kv_cache_bytes / count + workload.activation_bytes + 1
            batch = batch_within(smallest, share_per_rank(model, sizes, count), per_rank)
            options.append(Placement("tensor", batch, f"it fits no one GPU, and every layer splits {count} ways"))
            why_not = "a tensor-parallel share is too large for the smallest"
        options.append(Placement("device_map", batch_within(room), f"it fits the GPUs together, and {why_not}"))
    else:
        options.append(Placement("none", batch_within(room), f"it fits {'the GPU' if count else 'main memory'}"))
    excess = max(weights + workload.bytes_for(batch_size), load_peak) - room
    beyond = "main memory" if count and excess <= USABLE_SHARE * hardware.memory else "the disk"
    reason = f"it is {format_size(max(excess, 1))} too large, so weights go to {beyond}"
    if smaller_batch := max(option.largest_batch for option in options):
        reason += f"; a batch of {smaller_batch} would fit"
    elif max(weights, load_peak) < room:
        reason += "; a shorter context would fit"
    offload = Placement("offload", smaller_batch, reason)
    return next((option for option in options if option.largest_batch >= batch_size), offload)
