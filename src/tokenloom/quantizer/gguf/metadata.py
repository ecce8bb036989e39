"""The metadata of the files that are written: of a conversion, and of the quantised file."""

import re
import warnings
from dataclasses import replace
from typing import Any

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf import SAMPLING
from tokenloom.checkpoint.ollama.tokenizers import with_usual_tokenizer
from tokenloom.errors import TokenloomWarning
from tokenloom.models.family import Family
from tokenloom.quantizer.original import FloatModel
from tokenloom.text.gguf_export import added_keys, chat_keys, tokenizer_keys
from tokenloom.text.gguf_keys import KEY
from tokenloom.text.pretokenizers import PRETOKENIZERS, published_pretokenizer

_STALE = re.compile(r"split\.|quantize\.|general\.(alignment|quantized_by)$")
_OF_PHI3 = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def _name(original: FloatModel) -> str:
    """Names the model after its folder or its repository.

    Only by its name does llama.cpp know Phi-3's tokenizer, and under that name it loads no file without its tokens.
    """
    folder, codec = original.files.folder.resolve(), original.codec
    name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    strips = any(token.rstrip for token in codec.added.values()) and None not in map(codec.token_to_id, _OF_PHI3)
    if strips and original.checkpoint.config.get("model_type") == "phi3":
        return f"{name} (Phi-3)"
    return re.sub("(?i)(phi)-?(3)", r"\1 \2", name)


def _sampling_keys(generation: Config) -> dict[str, Any]:
    stated = {theirs: generation.get(ours) for theirs, ours in SAMPLING.items()}
    return {
        f"general.sampling.{name}": (int if name == "top_k" else float)(value)
        for name, value in stated.items()
        if isinstance(value, int | float)
    }


def of_conversion(original: FloatModel, family: Family, architecture: str) -> dict[str, Any]:
    model, checkpoint, codec = original.model, original.checkpoint, original.codec
    deep = checkpoint.config.section("vision_config").get("deepstack_visual_indexes")  # its mmproj file must agree
    own = {**family.gguf_keys(model), "vocab_size": model.vocab_size, "n_deepstack_layers": len(deep) if deep else None}
    starts = [id for id in checkpoint.config.token_ids("bos_token_id") if 0 <= id < model.vocab_size]
    return {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": _name(original),
        **_sampling_keys(checkpoint.generation),
        **{f"{architecture}.{key}": value for key, value in own.items()},
        KEY + "bos_token_id": starts[0] if starts and "bos_token" not in (codec.template or "") else None,
        **tokenizer_keys(codec, original.files.folder, model.vocab_size, checkpoint.end_ids, architecture == "gemma4"),
        KEY + "suppress_tokens": list(checkpoint.generation.token_ids("suppress_tokens")),
    }


def of_output(original: FloatModel, stored: Config) -> dict[str, Any]:
    """Keeps what the source `stored`, with what the reader mends in it and what an adapter changes."""
    stored, files, checkpoint = with_usual_tokenizer(stored), original.files, original.checkpoint
    kept = {key: value for key, value in stored.values.items() if not _STALE.match(key)} | {"general.type": "model"}
    if kept.get(KEY + "model") == "gpt2" and kept.get(KEY + "pre") in (None, "", "default"):
        split = published_pretokenizer(kept[KEY + "tokens"])
        kept[KEY + "pre"] = next((name for name, each in PRETOKENIZERS.items() if each == split), None)
    if original.merged:
        codec = replace(files, ollama=None).read_codec(stored)
        kept |= added_keys(stored, codec) | chat_keys(codec, checkpoint.end_ids, original.model.vocab_size)
        kept |= _sampling_keys(checkpoint.generation)
    if files.ollama and files.ollama.settings:
        warnings.warn(
            f"The Modelfile of {files.ollama.name}, with any template, system message and parameters, is no part of a "
            "GGUF file. To keep it, save what `ollama show --modelfile` prints, and name the new file after FROM",
            TokenloomWarning,
            stacklevel=6,
        )
    return kept
