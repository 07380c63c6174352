"""Build a model's GPU operators into the cache, from its config alone and with no GPU."""

import argparse
import json

import torch

from hf_lowbit.backends import gpus
from hf_lowbit.backends.selection import build_ahead
from hf_lowbit.checkpoint.importing.routing import follow_source
from hf_lowbit.hf.plan import foreign_model
from hf_lowbit.planning.fitting import assignment_for
from hf_lowbit.planning.machine.described import resolve_hardware
from hf_lowbit.planning.recipe import skeleton
from hf_lowbit.planning.recipe.assignment import assign_recorded
from hf_lowbit_cli.commands.options import config_from, leaves_width_open


def run(args: argparse.Namespace) -> None:
    config, machine = config_from(args), resolve_hardware(args.hardware)
    foreign = foreign_model(args.model, None, args.trust_remote_code)
    model_config = foreign.skeleton.config if foreign else skeleton.read_config(args.model, args.trust_remote_code)
    dtype = config.compute_dtype if isinstance(config.compute_dtype, torch.dtype) else torch.float16
    model = skeleton.build(model_config, dtype, args.trust_remote_code)
    if (stored := skeleton.packed_config(model_config)) is not None:
        assignment = assign_recorded(model, stored, same_architecture=False)
    elif config.bits == "auto" or config.max_size is not None:
        raise ValueError("these widths are chosen while loading: quantize first, and name the packed checkpoint")
    elif foreign:
        config = foreign.settled(config, leaves_width_open(args))
        assignment = follow_source(assignment_for(model, config, machine), foreign.routes, config)
    else:
        assignment = assignment_for(model, config, machine)
    untied = {name: target.scheme for name, target in assignment.targets.items() if len(target.names) == 1}
    schemes = {
        scheme
        for name, scheme in untied.items()
        if not scheme.experts and not isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
    }
    folders, cache = [str(folder) for folder in build_ahead(schemes, dtype, machine.gpus)], str(gpus.cache_folder())
    advice = f"Copy {cache} to the other machine, and name it there in {gpus.CACHE_VARIABLE}."
    print(json.dumps({"cache": cache, "operators": folders}, indent=2) if args.json else "\n".join([*folders, advice]))
