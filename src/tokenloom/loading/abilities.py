"""Works out whether a model embeds, reranks or reads pictures."""

import os

from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.pooling import PoolingSettings
from tokenloom.errors import CheckpointError
from tokenloom.loading.assembly import Assembly
from tokenloom.loading.sources import ResolvedSource
from tokenloom.loading.towers import TowerSource, vision_for
from tokenloom.pipeline.abilities import Abilities
from tokenloom.pipeline.pooled_texts import DOCUMENT, QUERY, PooledEncoder
from tokenloom.pipeline.pooling import Pooling, Port
from tokenloom.results import ModelInfo
from tokenloom.text.codec import Codec

# The prompt that Qwen3-Reranker was trained on, which its first files do not hold.
_QWEN_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    f"search query, retrieve relevant passages that answer the query\n<Query>: {QUERY}\n<Document>: {DOCUMENT}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def _is_named_a_reranker(checkpoint: Checkpoint, assembly: Assembly, files: ResolvedSource) -> bool:
    """Nothing but its name tells Qwen3-Reranker from Qwen3."""
    stated = checkpoint.tokenizer.get("general.name") if isinstance(checkpoint.tokenizer, Config) else ""
    source = os.path.basename(os.path.normpath(assembly.options.source))
    hub_name = files.folder.parent.parent.name if files.folder.parent.name == "snapshots" else ""
    names = source, files.folder.absolute().name, hub_name, stated, checkpoint.config.get("_name_or_path")
    return checkpoint.config.get("model_type") == "qwen3" and "reranker" in str(names).lower()


def _judge(checkpoint: Checkpoint, codec: Codec, settings: PoolingSettings) -> str:
    """Returns the prompt in which a model that reads left to right is asked about a query and a document."""
    prompt = (
        checkpoint.tokenizer.get("tokenizer.chat_template.rerank") if isinstance(checkpoint.tokenizer, Config) else None
    )
    if not prompt and codec.template and all(role in codec.template for role in ("query", "document")):
        from tokenloom.chat.template import ChatTemplate

        texts = {"system": settings.default_prompt, "query": QUERY, "document": DOCUMENT}
        messages = [{"role": role, "content": text} for role, text in texts.items() if text]
        prompt = ChatTemplate(codec.template, codec.special_tokens).render(messages, {"add_generation_prompt": True})
    if (
        isinstance(prompt, str)
        and prompt.count(QUERY) == prompt.count(DOCUMENT) == 1
        and QUERY in prompt.partition(DOCUMENT)[0]
    ):
        return prompt
    if checkpoint.config.get("model_type") != "qwen3":
        raise CheckpointError(
            f"{checkpoint.config.path} is of a reranker whose chat template does not show a query and then a document"
        )
    return _QWEN_JUDGE


def _pooling(
    checkpoint: Checkpoint, assembly: Assembly, files: ResolvedSource, codec: Codec, info: ModelInfo
) -> Pooling | None:
    model, settings = assembly.config.model, checkpoint.pooling
    if not settings and _is_named_a_reranker(checkpoint, assembly, files):
        words = [id for word in ("yes", "no") if (id := codec.token_to_id(word)) is not None]
        settings = PoolingSettings(scores=True, answers=tuple(words)) if len(words) == 2 else None
    if not settings:
        return None
    width = model.pooler.width(model.width) if model.pooler else model.vocab_size
    answers = settings.answers or tuple(range(width))
    if settings.scores and (len(answers) > 2 or max(answers) >= width or min(answers) < 0):
        raise CheckpointError(f"{checkpoint.config.path} is of a reranker, but its last layer does not give one score")
    judge = _judge(checkpoint, codec, settings) if settings.scores and not model.is_encoder else None
    segments = model.segments is not None and model.segments.shape[0] > 1
    encoder = PooledEncoder(codec, settings, info, segments, judge)
    return Pooling(settings, encoder, width, model.needs_whole_texts, answers)


def capabilities_of(checkpoint: Checkpoint, assembly: Assembly, files: ResolvedSource) -> tuple[str, ...]:
    """Names what a model can do, without its tokenizer."""
    pooling = checkpoint.pooling
    can = {
        "completion": assembly.config.model.head is not None,
        "embedding": pooling and not pooling.scores,
        "rerank": pooling.scores if pooling else _is_named_a_reranker(checkpoint, assembly, files),
        "vision": TowerSource(assembly.options.source, files, checkpoint.config.get("model_type")).exists,
    }
    return tuple(name for name, is_so in can.items() if is_so)


def abilities_of(
    checkpoint: Checkpoint, assembly: Assembly, files: ResolvedSource, codec: Codec, info: ModelInfo
) -> Abilities:
    model, tower = (
        assembly.config.model,
        TowerSource(assembly.options.source, files, checkpoint.config.get("model_type")),
    )
    inner, final = Port(model.residual_width, model.hidden_scales[0]), Port(model.width, model.hidden_scales[1])
    return Abilities(
        generates=model.head is not None,
        pooling=_pooling(checkpoint, assembly, files, codec, info),
        vision=vision_for(tower, assembly.config),
        pictures_are_blocks=any(each.lookahead == "picture" for each in model.attentions),
        ports=[*[inner] * len(model.layers), final],
    )
