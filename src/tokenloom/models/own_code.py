"""Checkpoints whose `auto_map` names a model class. Their code is never run."""

import re
from collections.abc import Callable, Collection

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.hub_cache import noted_listing

_ROLES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelWithLMHead", "AutoModel")
_CLASS_ENDING = re.compile(r"(forcausallm|forconditionalgeneration|(lmhead)?model)$")
# Published modules whose class of the family's name computes what the stock one does: those that
# transformers took in, and Together's Llama, which only calls FlashAttention.
_PUBLISHED = {
    "phi3": ("modeling_phi3",),
    "deepseek_v3": ("modeling_deepseek",),
    "minimax_m2": ("modeling_minimax_m2",),
    "nemotron_h": ("modeling_nemotron_h",),
    "nomic_bert": ("modeling_hf_nomic_bert",),
    "llama": ("modeling_flash_llama",),
}


def named_class(config: Config) -> str | None:
    """Returns `auto_map`'s model class, such as `modeling_x.XForCausalLM`, perhaps after `owner/repository--`."""
    code = next(filter(None, map(config.section("auto_map").get, _ROLES)), None)
    return str(code)[:200] if code else None


def own_class(config: Config, is_known: Callable[[str], bool]) -> str | None:
    """Returns the class that `auto_map` names, unless it is the code of a model that transformers has since taken in.

    Such code has a class that `is_known`, which gets its name in lower case, in a module named after the family:
    `modeling_deepseek` for `deepseek_v3`.
    """
    if not (code := named_class(config)):
        return None
    family = str(config.get("model_type"))
    module, _, name = code.rpartition("--")[2].rpartition(".")
    stem = module.lower().removeprefix("modeling").replace("_", "")
    is_familys = module in _PUBLISHED.get(family, ()) or (stem and family.replace("_", "").startswith(stem))
    return None if is_familys and is_known(name.lower()) else code


def is_stock(config: Config, code: str, families: Collection[str]) -> bool:
    """Whether `code` is known to be the stock class of one of these families.

    The class's name alone proves nothing, since an edited copy of transformers' file keeps it. So the module must be a
    published one, or else have transformers' name for it and not come with the checkpoint.
    """
    repository, _, local = code.rpartition("--")
    module, _, name = local.rpartition(".")
    stem = _CLASS_ENDING.sub("", name.lower().replace("_", ""))
    for family in (each for each in families if each.replace("_", "") == stem):
        if module in _PUBLISHED.get(family, ()):
            return True
        if module == f"modeling_{family}" and not repository:
            file = config.path.with_name(f"{module}.py")
            return not file.exists() and file.name not in (noted_listing(file.parent) or ())
    return False


def without_own_code(config: Config) -> Config:
    """Returns the config without `auto_map`, as it would be for the stock class."""
    values = {name: value for name, value in config.values.items() if name != "auto_map"}
    if isinstance(values.get("text_config"), dict):
        values["text_config"] = without_own_code(config.section("text_config")).values
    return Config(config.path, values)
