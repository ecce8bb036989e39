"""Small random models that read pictures, pictures to show them, and what transformers makes of both."""

import base64
import copy
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from support import encoder_toys, toys

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SPECIALS = [
    *("<pad>", "</s>", "<s>", "<image>", "<fake_token_around_image>", "<global-img>", "<start_of_image>"),
    *("<end_of_image>", "<|image>", "<|image|>", "<image|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)),
]
_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_VIT = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3, "num_attention_heads": 2}
_QWEN = {"hidden_size": 48, "intermediate_size": 72, "depth": 3, "num_heads": 2, "patch_size": 4}
_QWEN |= {"num_position_embeddings": 25}
_GEMMA4 = _VIT | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "position_embedding_size": 256}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PIXELS = _HALVES | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 6400}}
_GEMMA4_PIXELS = {"patch_size": 4, "max_soft_tokens": 70}
_UNIFIED = {"patch_size": 4, "mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 80}
# The model type, its text toy and changes to it, its tower, more of its config, and its processor's class and settings.
TOYS = {
    "smolvlm": (
        *(
            "idefics3",
            "llama",
            {"architectures": ["VLlama3ForCausalLM"]},
            _VIT | {"image_size": 34, "patch_size": 4},
            {"scale_factor": 2},
        ),
        *("Idefics3", {"size": {"longest_edge": 102}, "max_image_size": {"longest_edge": 34}}),
    ),
    "gemma3": (
        *(
            "gemma3",
            "gemma3",
            {"final_logit_softcapping": None, "query_pre_attn_scalar": 32},
            _VIT | {"image_size": 64, "patch_size": 4, "vision_use_head": False},
        ),
        *({"mm_tokens_per_image": 64}, "Gemma3", {"size": {"height": 64, "width": 64}, "image_seq_length": 64}),
    ),
    "gemma4": ("gemma4", "gemma4", {}, _GEMMA4 | {"use_clipped_linears": True}, {}, "Gemma4", _GEMMA4_PIXELS),
    "gemma4-moe": (
        *("gemma4", "gemma4-moe", {"use_bidirectional_attention": "vision"}, _GEMMA4 | {"standardize": True}),
        *({}, "Gemma4", _GEMMA4_PIXELS),
    ),
    "gemma4-unified": (
        *("gemma4_unified", "gemma4-moe", {"use_bidirectional_attention": "vision", "enable_moe_block": False}),
        *(_UNIFIED, {}, "Gemma4", _GEMMA4_PIXELS),
    ),
    "qwen3-vl": (
        *(
            "qwen3_vl",
            "qwen3",
            {"num_hidden_layers": 3, "use_sliding_window": False, "sliding_window": None},
            _QWEN | {"deepstack_visual_indexes": [0, 1]},
        ),
        *({}, "Qwen2VL", _QWEN_PIXELS),
    ),
    "qwen3.5": ("qwen3_5", "qwen3.5", {}, _QWEN, {}, "Qwen2VL", _QWEN_PIXELS),
}
_MARKERS = {"idefics3": "<image>", "gemma3": "<start_of_image>", "gemma4": "<|image|>"}
_TOKENS = {"idefics3": "<image>", "gemma3": "<image>", "gemma4": "<|image|>"}


def drawn(width, height, seed=0):
    """Random shapes on a gradient."""
    rng = np.random.default_rng(seed)
    image = Image.merge(
        "RGB", [Image.linear_gradient("L").rotate(turn).resize((width, height)) for turn in (0, 90, 180)]
    )
    for _ in range(6):
        xs, ys = (sorted(rng.integers(0, side, 2).tolist()) for side in (width, height))
        ImageDraw.Draw(image).ellipse((xs[0], ys[0], xs[1], ys[1]), fill=tuple(rng.integers(0, 256, 3).tolist()))
    return image


def written(word, width=480, height=120):
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(min(height * 2 // 3, width // 5))
    ImageDraw.Draw(image).text((width // 2, height // 2), word, fill="black", font=font, anchor="mm")
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def as_base64(image):
    return base64.b64encode(saved(image)).decode()


def as_url(image):
    return f"data:image/png;base64,{as_base64(image)}"


def asking(*pieces):
    """A user's message, of texts and pictures."""
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in pieces
    ]
    return [{"role": "user", "content": parts}]


def _stem(family):
    return family.removesuffix("_unified")


def write(name, folder):
    family, text_toy, changes, vision, more, processor, pixels = copy.deepcopy(TOYS[name])
    torch.manual_seed(0)
    marker = _MARKERS.get(_stem(family), "<|vision_start|><|image_pad|><|vision_end|>")
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    tokenizer = encoder_toys.byte_tokenizer(_SPECIALS, chat_template=_TEMPLATE.replace("MARKER", marker), **named)
    text = copy.deepcopy((toys.TOYS | toys.FAMILY_TOYS)[text_toy][1]) | changes
    text |= {
        "vocab_size": 336,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
    }
    if text.get("hidden_size_per_layer_input"):
        text["vocab_size_per_layer_input"] = 336
    if "qwen" in family:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 2, 1]}
        text.pop("rope_scaling", None)
        vision["out_hidden_size"] = text["hidden_size"]
    token = tokenizer.convert_tokens_to_ids(_TOKENS.get(_stem(family), "<|image_pad|>"))
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, image_token_id=token, **more
    )
    model = encoder_toys.randomise(transformers.AutoModelForImageTextToText.from_config(config))
    for key, buffer in model.named_buffers():
        if key.endswith(("_min", "_max", "std_bias", "std_scale")):
            buffer.uniform_(0.8, 1.6).mul_(-1 if key.endswith("_min") else 1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**pixels).save_pretrained(folder)


def _merged(patches, places):
    """What the unified model's own processor, which needs torchvision, makes of the other's patches."""
    rows, columns = (int(places[:, axis].max()) + 1 for axis in (1, 0))
    large = patches[: rows * columns].view(rows // 3, 3, columns // 3, 3, 4, 4, 3).permute(0, 2, 1, 4, 3, 5, 6)
    grid = torch.cartesian_prod(torch.arange(rows // 3), torch.arange(columns // 3)).flip(1)
    spare = (0, 0, 0, 70 - len(grid))
    return torch.nn.functional.pad(large.reshape(len(grid), -1), spare), torch.nn.functional.pad(grid, spare, value=-1)


def _inputs(family, folder, pictures):
    """The tower's inputs, and the text that each picture stands for."""
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    processor = getattr(transformers, f"{settings['image_processor_type'].removesuffix('Pil')}Pil").from_pretrained(
        folder
    )
    if family == "idefics3":
        found = dict(processor([pictures], return_tensors="pt", return_row_col_info=True))
        whole = transformers.Idefics3Processor(processor, transformers.AutoTokenizer.from_pretrained(folder), 16)
        texts = [whole.replace_image_token(found, index) for index in range(len(pictures))]
        return {"pixel_values": found["pixel_values"]}, texts
    found = dict(processor(pictures, return_tensors="pt"))
    if family == "gemma3":
        return {"pixel_values": found["pixel_values"]}, [
            f"\n\n<start_of_image>{'<image>' * 64}<end_of_image>\n\n"
        ] * len(pictures)
    if "qwen" in family:
        return found, [
            f"<|vision_start|>{'<|image_pad|>' * (int(grid.prod()) // 4)}<|vision_end|>"
            for grid in found["image_grid_thw"]
        ]
    texts = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in found.pop("num_soft_tokens_per_image")]
    if family == "gemma4_unified":
        found = dict(zip(found, map(torch.stack, zip(*map(_merged, *found.values()), strict=True)), strict=True))
    return found, texts


def oracle(name, folder, messages, count):
    """The length of the prompt, and `count` greedy tokens with their log-probabilities."""
    family, tokenizer = TOYS[name][0], transformers.AutoTokenizer.from_pretrained(folder)
    pictures = [
        part["image"] for each in messages for part in each["content"] if isinstance(part, dict) and "image" in part
    ]
    inputs, texts = _inputs(family, folder, pictures)
    marker = _MARKERS.get(_stem(family), "<|vision_start|><|image_pad|><|vision_end|>")
    first, *others = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(marker)
    ids = torch.tensor([tokenizer.encode(first + "".join(map(str.__add__, texts, others)), add_special_tokens=False)])
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    if family != "idefics3":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (
            ids == model.config.image_token_id
        ).long()
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    if (
        family == "gemma4_unified"
    ):  # with another cache, its full layers get the mask that is meant for the windowed ones
        options["cache_implementation"] = "static"
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **inputs, **options)
    new = out.sequences[0, ids.shape[1] :].tolist()
    return ids.shape[1], new, [float(row[0].log_softmax(0)[id]) for row, id in zip(out.logits, new, strict=True)]
