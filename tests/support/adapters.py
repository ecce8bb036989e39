"""LoRA adapters for toy models, written by PEFT."""

import copy

import numpy as np
import peft
import torch

from support import toys

IDS = toys.random_ids(30)


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def write_adapter(base, folder, dtype=torch.float32, safe=True, seed=0, tables=False, **settings):
    """Returns PEFT's logits."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (0.1 * torch.randn_like(parameter)).to(dtype).float()
    expected = logits_of(model)
    assert np.abs(expected - logits_of(base)).max() > 0.05
    model.to(dtype).save_pretrained(folder, safe_serialization=safe, save_embedding_layers=tables)
    return expected
