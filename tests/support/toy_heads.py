"""Toys with drafting heads, random or trained, and what transformers says that those heads compute."""

import re

import gguf
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from support import gguf_families, gguf_files, toys

_WORDS = 64  # the first ids
_NEXT = torch.randperm(_WORDS, generator=torch.Generator().manual_seed(0))
# MtpLayer's names, and those in Qwen3.5's checkpoints and in GGUF.
_MTP_NAMES = {
    "eh_proj": ("fc", "eh_proj"),
    "enorm": ("pre_fc_norm_embedding", "enorm"),
    "hnorm": ("pre_fc_norm_hidden", "hnorm"),
    "post_norm": ("norm", "shared_head_norm"),
    "mtp_block": ("layers.0", None),
}


def texts(count, length):
    """In the trained toys' language each token has a usual successor, and one time in ten the id next to that."""
    ids = [torch.randint(_WORDS, [count])]
    while len(ids) < length:
        ids.append((_NEXT[ids[-1]] + (torch.rand(count) < 0.1)) % _WORDS)
    return torch.stack(ids, 1)


def train(modules, logits_of, steps=30):
    """`logits_of(ids)` gives the model's logits and the head's, each for the token after every one."""
    optimiser = torch.optim.Adam(torch.nn.ModuleList(modules).parameters(), 0.01)
    for _ in range(steps):
        ids = texts(6, 49)
        losses = [torch.nn.functional.cross_entropy(each.mT, ids[:, 1:]) for each in logits_of(ids[:, :-1])]
        optimiser.zero_grad()
        sum(losses).backward()
        optimiser.step()


class Mtp:
    """A Qwen3.5 toy with transformers' multi-token prediction layer, which it writes to `folder`."""

    def __init__(self, name, folder, trained=False):
        small = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        toys.write_toy(name, folder, **small)
        self.folder, self.model = folder, toys.oracle(folder)
        last = self.model.model.layers[-1]
        self.layer = MtpLayer(self.model.config, type(last), type(last.input_layernorm), 1).eval()
        for parameter in self.layer.parameters():
            torch.nn.init.normal_(parameter, 0, 0.15)
        if trained:
            train([self.model, self.layer], self._both)
            self.model.save_pretrained(folder)
        parts = ((key.partition("."), value) for key, value in self.layer.state_dict().items())
        own = {f"mtp.{_MTP_NAMES[part][0]}.{rest}": value for (part, _, rest), value in parts}
        save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors", {"format": "pt"})
        toys.edit_json(folder / "config.json", mtp_num_hidden_layers=1)

    def _before(self, ids):
        """The model's hidden states, one place on. As in llama.cpp, zeros come before the first token."""
        return torch.nn.functional.pad(self.model.model(ids, use_cache=False).last_hidden_state, (0, 0, 1, 0))

    def _head(self, ids, before):
        places = torch.arange(ids.shape[1])[None]
        mask = torch.full([ids.shape[1]] * 2, -torch.inf).triu(1)[None, None]
        angles = self.model.model.rotary_emb(before, places.expand(3, 1, -1))
        return self.layer(self.model.model.embed_tokens(ids), before, angles, mask, places, None)

    def _both(self, ids):
        before = self._before(ids)
        return self.model.lm_head(before[:, 1:]), self.model.lm_head(self._head(ids, before[:, :-1]))

    @torch.no_grad()
    def draft_logits(self, ids, drafted):
        """The head's logits after `ids`, of which the last `drafted` are its own guesses."""
        ids = torch.tensor([ids])
        before = self._before(ids[:, : -1 - drafted])
        for _ in range(1 + drafted):
            before = torch.cat([before, self._head(ids[:, : before.shape[1]], before)[:, -1:]], 1)
        return self.model.lm_head(before[0, -1]).numpy()

    def add_to_gguf(self, writer, kind="F32"):
        config = self.model.config
        index, architecture = config.num_hidden_layers, writer.arch
        (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        names = gguf.get_tensor_name_map(known, index + 1)
        writer.kv_data[0].pop(f"{architecture}.block_count", None)
        writer.add_block_count(index + 1)
        writer.add_nextn_predict_layers(1)
        for key, value in self.layer.state_dict().items():
            part, _, rest = key.partition(".")
            value = value + key.endswith("norm.weight")
            if part == "mtp_block":
                stored = gguf_families.rearranged(config, architecture, names, f"model.layers.{index}.{rest}", value)
            else:
                stored = {f"blk.{index}.nextn.{_MTP_NAMES[part][1]}.weight": value}
            for name, values in stored.items():
                own = gguf.GGMLQuantizationType[kind if values.ndim > 1 and not re.search("gate_inp", name) else "F32"]
                writer.add_tensor(name, gguf_files.encode(values.numpy(), own.name, None), raw_dtype=own)

    def write_head_file(self, path, kind="F32"):
        writer = gguf.GGUFWriter(path, "qwen35")
        self.add_to_gguf(writer, kind)
        gguf_files.finish(writer)
