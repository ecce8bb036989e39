"""Toys with drafting heads, random or trained, and what transformers says that those heads compute."""

import copy
import re
from types import SimpleNamespace

import gguf
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from support import gguf_families, gguf_files, toys

WORDS = 64  # the first ids
_NEXT = torch.randperm(WORDS, generator=torch.Generator().manual_seed(0))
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
    ids = [torch.randint(WORDS, [count])]
    while len(ids) < length:
        ids.append((_NEXT[ids[-1]] + (torch.rand(count) < 0.1)) % WORDS)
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
        self.options = {}  # for `load`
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


class Assistant:
    """A Gemma 4 toy, which it writes to `folder`, and transformers' assistant for it, which goes one level down."""

    def __init__(self, name, folder, trained=False, kind="gemma4", **settings):
        vocabulary = {"vocab_size": 512, "vocab_size_per_layer_input": 512}  # clusters must divide it
        toys.write_toy(name, folder, **vocabulary, final_logit_softcapping=30.0)
        self.folder, self.model = folder, toys.oracle(folder)
        self.options = {"draft_model": folder / "assistant"}
        text = copy.deepcopy(toys.FAMILY_TOYS[name][1]) | {"model_type": f"{kind}_text", "vocab_size": 512}
        text |= {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
        text |= {"layer_types": ["sliding_attention", "full_attention"]}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"use_double_wide_mlp": False, "enable_moe_block": False}
        settings |= {"text_config": text, "backbone_hidden_size": self.model.config.hidden_size}
        config = transformers.AutoConfig.for_model(f"{kind}_assistant", **settings)
        self.head = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for key, values in self.head.state_dict().items():
            if key.endswith("token_ordering"):
                values.copy_(torch.randperm(len(values)))
            else:
                torch.nn.init.normal_(values, 0.7 * (values.ndim == 1), 0.15)
        if trained:
            train([self.model, self.head], self._both)
            self.model.save_pretrained(folder)
        self.head.save_pretrained(folder / "assistant")

    def _joined(self, ids, before):
        return torch.cat([self.model.get_input_embeddings()(ids), before], -1)

    def _both(self, ids):
        """Every position at once, which the assistant's own class cannot mask."""
        out, places = self.model.model(ids, return_shared_kv_states=True, use_cache=False), torch.arange(ids.shape[1])
        x = self.head.pre_projection(self._joined(ids, out.last_hidden_state.roll(1, 1)))
        back = (places[:, None] - places)[None, None]
        reaches = {"full_attention": len(places), "sliding_attention": toys.WINDOW}
        masks = {kind: -1e9 * ((back < 1) | (back >= reach)) for kind, reach in reaches.items()}
        x = self.head.model(
            inputs_embeds=x, attention_mask=masks, shared_kv_states=out.shared_kv_states, use_cache=False
        ).last_hidden_state
        return self.model.lm_head(out.last_hidden_state), self.head.lm_head(x)

    @torch.no_grad()
    def draft_logits(self, ids, drafted):
        """The head's logits after `ids`, of which the last `drafted` are its own guesses. NaN where it scores none."""
        ids, place = torch.tensor([ids]), len(ids) - 1 - drafted
        out = self.model.model(ids[:, :place], return_shared_kv_states=True, use_cache=False)
        shared, before = dict(out.shared_kv_states), out.last_hidden_state[:, -1:]
        # As in llama.cpp, the window counts the query's own position. Transformers keeps a key or two more.
        shared["sliding_attention"] = [each[:, :, 1 - toys.WINDOW :] for each in shared["sliding_attention"]]
        for token in ids[:, place:].split(1, 1):
            out = self.head(
                inputs_embeds=self._joined(token, before), position_ids=torch.tensor([[place]]), shared_kv_states=shared
            )
            before = out.last_hidden_state
        logits = out.logits[0, 0]
        return logits.masked_fill((logits == logits.min()) & self.head.config.use_ordered_embeddings, torch.nan).numpy()

    def write_head_file(self, path):
        config, writer = self.head.config, gguf.GGUFWriter(path, "gemma4-assistant")
        text = SimpleNamespace(config=config.text_config, model=self.head.model)
        keys, tensors = gguf_families.metadata(text, "gemma4")
        keys |= {"embedding_length_out": config.backbone_hidden_size, "nextn_predict_layers": keys["block_count"]}
        for key, value in keys.items():
            writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, keys["block_count"])
        for name, values in self.head.state_dict().items():
            if name.startswith("model."):
                tensors |= gguf_families.rearranged(text.config, "gemma4", names, name, values.numpy())
            elif "_projection" in name:
                tensors[f"nextn.{name}"] = values.numpy()
        for name, values in tensors.items():
            writer.add_tensor(name, values)
        gguf_files.finish(writer)
