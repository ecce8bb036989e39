"""Qwen4 with experts. Only its defaults differ from the experimental model's."""

from tokenloom.models.families.qwen4 import Qwen4
from tokenloom.models.families.qwen4_exp import Qwen4Exp


class Qwen4Moe(Qwen4Exp, model_type="qwen4_moe_text", multimodal="qwen4_moe"):
    defaults = {**Qwen4.defaults, **Qwen4Exp.defaults, "indexer_n_heads": 4}
