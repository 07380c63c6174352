"""A recipe for each class of decoder layer, which writes it as a program.

A recipe may be wrong for a variant or for another version of Transformers: no program runs before it is proved.
"""

from hf_lowbit.engine.fused.families import dense, gemmas, hybrids, mixtures
from hf_lowbit.engine.fused.families.parts import Recipe

RECIPES: dict[str, Recipe] = dense.RECIPES | gemmas.RECIPES | mixtures.RECIPES | hybrids.RECIPES


def recipe_for(layer_class: type) -> Recipe | None:
    is_stock = layer_class.__module__.startswith("transformers.models.")
    return RECIPES.get(layer_class.__name__.removesuffix("DecoderLayer")) if is_stock else None
