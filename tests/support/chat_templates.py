"""Chat templates with the habits of published ones, and tokenizers that have their markers."""

import functools
import os
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.text.codec import Codec
from tokenloom.text.reader import read_parts
from tokenloom.tokenizer import Tokenizer

_GO = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|done|>{% endif %}"
_TURN = "<|turn|>{{ m.role }}\n{{ m.content }}<|done|>"
_CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
_CALLS = "{% for c in m.tool_calls %}" + _CALL + "{% endfor %}"
_RESULT = "<|turn|>user\n<tool_response>{{ m.content | tojson }}</tool_response><|done|>"


def _each(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + _GO


def _refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so') }}{% endif %}"


def _with_calls(calls, otherwise=_TURN):
    return (
        "{% if m.tool_calls %}"
        + calls
        + "{% elif m.role == 'tool' %}"
        + _RESULT
        + "{% else %}"
        + otherwise
        + "{% endif %}"
    )


OWN = {
    "takes-anything": _each(_with_calls("<|turn|>assistant\n{{ m.content }}" + _CALLS + "<|done|>"), _TOOLS),
    "first-system-only": _each("{% if m.role != 'system' or loop.first %}" + _TURN + "{% endif %}"),
    "last-system-only": _each(
        "{% if m.role in ['user', 'assistant'] %}<|turn|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|done|>"
        "{% endif %}",
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}",
    ),
    "alternates": _each(_refuse("m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content") + _TURN),
    "alternates-around-calls": _each(
        "{% if m.role != 'tool' and not m.tool_calls %}"
        + _refuse("(m.role == 'user') != ns.asks")
        + "{% set ns.asks = not ns.asks %}{% endif %}"
        + "{% for c in m.tool_calls %}" + _refuse("c.id | length != 9") + "{% endfor %}"
        + _with_calls("<|turn|>assistant\n" + _CALLS + "<|done|>"),
        _TOOLS + "{% set ns = namespace(asks=true) %}",
    ),
    "one-call-a-turn": _each(
        _refuse("m.tool_calls and m.content and m.thinking")
        + _refuse("m.role == 'tool' and not (loop.previtem is defined and loop.previtem.tool_calls)")
        + _with_calls("<|call|>{% set c = m.tool_calls[0] %}" + _CALL + "<|done|>"),
        _TOOLS,
    ),
    "lists-arguments": _each(
        _with_calls(
            "<|turn|>assistant\n{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
            "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}</tool_call>{% endfor %}<|done|>"
        ),
        _refuse("not messages | selectattr('role', 'eq', 'user') | list") + _TOOLS,
    ),
    "parts-only": _each("<|turn|>{{ m.role }}\n{% for part in m.content %}{{ part.text }}{% endfor %}<|done|>"),
    "last-message-only": "<|turn|>{{ messages[-1].content }}<|done|>" + _GO,
    "writes-ascii": _each("<|turn|>{{ m | tojson(ensure_ascii=true) }}<|done|>", _TOOLS),
}  # fmt: skip

# Those in llama.cpp's source whose models are of a family that runs natively.
PUBLISHED = """
    Bielik-11B-v3.0-Instruct HuggingFaceTB-SmolLM3-3B MiMo-VL Mistral-Small-3.2-24B-Instruct-2506
    NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-QwQ-32B
    Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B deepseek-ai-DeepSeek-R1-Distill-Llama-8B
    deepseek-ai-DeepSeek-R1-Distill-Qwen-32B fireworks-ai-llama-3-firefunction-v2 google-gemma-2-2b-it
    google-gemma-4-31B-it llama-cpp-deepseek-r1 meetkai-functionary-medium-v3.1 meetkai-functionary-medium-v3.2
    meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct meta-llama-Llama-3.3-70B-Instruct
    microsoft-Phi-3.5-mini-instruct mistralai-Ministral-3-14B-Reasoning-2512 mistralai-Mistral-Nemo-Instruct-2407
    openai-gpt-oss-120b openbmb-MiniCPM5-1B unsloth-Apriel-1.5 unsloth-mistral-Devstral-Small-2507
""".split()  # noqa: SIM905
# More of those, which the random conversations try only with --full.
MORE_PUBLISHED = """
    Apriel-1.6-15b-Thinker-fixed GLM-4.6 GLM-4.7-Flash GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B Kimi-K2-Instruct
    Kimi-K2-Thinking LFM2-8B-A1B LFM2.5-8B-A1B LFM2.5-Instruct LFM2.5-VL LFM3 MiniMax-M2 NVIDIA-Nemotron-Nano-v2
    NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V3.2 moonshotai-Kimi-K2
    ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0 ibm-granite-granite-4.1 llm-jp-llm-jp-4.1-8b-thinking
""".split()  # noqa: SIM905

_MARKER = re.compile(
    r"<[|\uff5c][^<>\s'+]+>|<[^<>\s'+]+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>|</?(?:think|tool_call|tool_response)>"
)
_SHOWN = re.compile(
    r"</?(think|tool_call|tool_response)>|<\|channel>|<channel\|>|<\uff5c(User|Assistant)\uff5c>"
)  # not special, as published


def published_folder():
    if not (folder := Path(os.environ.get("LLAMA_CPP", ""), "models/templates")).exists():
        pytest.skip("LLAMA_CPP does not name llama.cpp's source")
    return folder


def source_of(name):
    return OWN[name] if name in OWN else (published_folder() / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def tokenizer_with(folder, template):
    """Cached, since compiling a template takes longer than most tests. Do not change the folder afterwards."""
    parts = read_parts(folder)
    return Tokenizer(PromptEncoder(Codec(parts, template), parts.vocabulary.size))


def write_tokenizer(folder, base, template):
    """`base`'s tokenizer with the template's markers as added tokens. Returns transformers' reading of it, and them."""
    inner = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    markers = sorted({*_MARKER.findall(template), "<s>", "</s>"})
    inner.add_tokens(
        [tokenizers.AddedToken(marker, special=not _SHOWN.fullmatch(marker), normalized=False) for marker in markers]
    )
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    return theirs, markers
