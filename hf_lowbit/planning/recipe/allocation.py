"""Mixed precision: a width and a code for each layer, so that the model meets a size with the least error."""

import dataclasses
import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import nn

from hf_lowbit.config import LowBitConfig
from hf_lowbit.formats.scheme import CODES, WIDTHS, Scheme
from hf_lowbit.methods.targets import Assignment, Target
from hf_lowbit.planning.recipe.assignment import codes_for, matches
from hf_lowbit.planning.recipe.footprint import float_tensor_bytes
from hf_lowbit.planning.recipe.sensitivity import expected_sensitivity
from hf_lowbit.text.sizes import format_size


class Candidate(NamedTuple):
    """One way to pack one weight."""

    nbytes: int
    error: float
    scheme: Scheme


def allowed_schemes(target: Target, config: LowBitConfig) -> list[Scheme]:
    """Every width, code and group size that the config leaves open for one weight."""
    scheme = target.scheme
    if target.pinned:
        return [scheme]
    group_was_chosen = config.group_size != "auto" or any(
        "group_size" in override and any(matches(name, pattern) for name in target.names)
        for pattern, override in (config.overrides or {}).items()
    )
    return [
        Scheme.for_shape(scheme.shape, bits, size, code=code)
        for bits in WIDTHS
        if bits >= target.least_bits
        for code in codes_for(config, bits)
        for size in (
            [scheme.group_size] if group_was_chosen else CODES[code].mixed_group_sizes(bits, scheme.in_features)
        )
    ]


def _greedy_knapsack(options: Mapping[str, list[Candidate]], budget: int) -> dict[str, Candidate]:
    """From each weight's smallest option, takes the step that removes the most error per byte until none fits."""
    chosen = {name: choices[0] for name, choices in options.items()}
    spare = budget - sum(option.nbytes for option in chosen.values())
    steps: list[tuple[float, str, Candidate]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        fitting = [
            ((option.error - now.error) / (option.nbytes - now.nbytes), name, option)
            for option in options[name]
            if 0 < option.nbytes - now.nbytes <= spare and option.error < now.error
        ]
        if fitting:
            heapq.heappush(steps, min(fitting))

    for name in options:
        offer(name)
    while steps:
        _, name, option = heapq.heappop(steps)
        if (cost := option.nbytes - chosen[name].nbytes) <= spare:
            chosen[name], spare = option, spare - cost
        offer(name)
    return chosen


def _best_mix(options: Mapping[str, list[Candidate]], budget: int) -> dict[str, Candidate]:
    """The greedy mix, or one with the largest weight a few steps away: one of its steps can be a tenth of the model."""
    largest = max(options, key=lambda name: options[name][-1].nbytes - options[name][0].nbytes)
    first = _greedy_knapsack(options, budget)
    others = sum(choices[0].nbytes for name, choices in options.items() if name != largest)
    place = options[largest].index(first[largest])
    neighbours = [
        option for option in options[largest][max(0, place - 3) : place + 4] if option.nbytes + others <= budget
    ]
    mixes = [first, *(_greedy_knapsack({**options, largest: [option]}, budget) for option in neighbours)]

    def rank(mix: dict[str, Candidate]) -> tuple[bool, float]:
        return sum(option.nbytes for option in mix.values()) < 0.98 * budget, sum(o.error for o in mix.values())

    return min(mixes, key=rank)


def allocate(model: nn.Module, config: LowBitConfig, assignment: Assignment, max_bytes: int) -> Assignment:
    """The assignment with widths changed so that the model takes at most `max_bytes`. It reads no weight."""
    fixed = sum(float_tensor_bytes(model, assignment).values())
    smallest = fixed + sum(min(s.nbytes for s in allowed_schemes(t, config)) for t in assignment.targets.values())
    if max_bytes < smallest:
        raise ValueError(
            f"max_size is {format_size(max_bytes)}, but the smallest that this config can make the model is "
            f"{format_size(smallest)}: max_size={smallest}"
        )
    return allocate_by_sensitivity(config, assignment, max_bytes - fixed, expected_sensitivity(model, assignment))


def allocate_by_sensitivity(
    config: LowBitConfig, assignment: Assignment, budget: int, sensitivity: Mapping[str, float]
) -> Assignment:
    """`least_error` among all that the config leaves open."""
    schemes = {name: allowed_schemes(target, config) for name, target in assignment.targets.items()}
    return least_error(assignment, schemes, budget, sensitivity)


def least_error(
    assignment: Assignment, schemes: Mapping[str, Iterable[Scheme]], budget: int, sensitivity: Mapping[str, float]
) -> Assignment:
    """One of its schemes for each weight, in at most `budget` bytes and with the least sum of sensitivity x error."""
    options = {
        name: sorted({Candidate(s.nbytes, sensitivity[name] * s.expected_error, s) for s in schemes[name]})
        for name in assignment.targets
    }
    mix = _best_mix(options, budget) if options else {}
    targets = {name: target._replace(scheme=mix[name].scheme) for name, target in assignment.targets.items()}
    return dataclasses.replace(assignment, targets=targets)
