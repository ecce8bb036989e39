"""Chooses an Ollama model's chat templates, from its Go template and the Jinja one in its GGUF file."""

import json
import re
from dataclasses import replace

from tokenloom.chat.gemma4_template import gemma4_template
from tokenloom.chat.go_templates import to_jinja
from tokenloom.chat.go_templates.lexer import UntranslatableError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.ollama.manifest import OllamaModel
from tokenloom.text.codec import TokenizerParts

_GEMMA4 = ("gemma4", "gemma4-small", "gemma4-large")
_NO_TEMPLATE = re.compile(r"\s*(\{\{-?\s*\.Prompt\s*-?\}\}\s*)?")  # Ollama's default, which base models keep


def _refusing(cause: str) -> str:
    """Returns a template that refuses every chat. With none at all, the commands would send raw prompts instead."""
    advice = "Give the chat_template.jinja of the model's maker as <opt:chat_template>, or send a plain prompt"
    return f"{{{{ raise_exception({json.dumps(f'{cause}. {advice}')}) }}}}"


def _templates(model: OllamaModel, parts: TokenizerParts, metadata: Config) -> tuple[str | None, str | None]:
    jinja, for_tools = parts.templates
    if model.renderer and not jinja:
        refusal = _refusing(
            f"Ollama writes these prompts with code of its own ({model.renderer!r:.40}), not a template"
        )
        is_small = bool(metadata.get("gemma4.embedding_length_per_layer_input"))
        return gemma4_template(is_small) if model.renderer in _GEMMA4 else refusal, refusal
    source = model.text("template")
    if model.renderer or _NO_TEMPLATE.fullmatch(source):  # a renderer imitates the maker's template
        return parts.templates
    if jinja and "</think>" in jinja and "think" not in source.lower():  # Ollama too takes the one that can do more
        return parts.templates
    try:
        translated = to_jinja(source, add_bos=bool(parts.vocabulary.around[0]))
    except UntranslatableError as error:
        translated = _refusing(f"It is a Go template of Ollama's, and Tokenloom cannot read {error!s:.120}")
    return translated, for_tools or (jinja if jinja and "tools" in jinja else None)


def with_templates(parts: TokenizerParts, model: OllamaModel, metadata: Config) -> TokenizerParts:
    return replace(parts, templates=_templates(model, parts, metadata))
