"""Our own Gemma 4 template, against Google's and against Ollama's renderer."""

import os
from pathlib import Path

import pytest
from support.format_cases import case
from support.ollama import real_ollama

from tokenloom.chat.gemma4_template import gemma4_template
from tokenloom.chat.template import ChatTemplate

LLAMA_CPP = os.environ.get("LLAMA_CPP")
SYSTEM, USER = {"role": "system", "content": " Be brief\n"}, {"role": "user", "content": "Hi "}
REPLY = {"role": "assistant", "content": "<|channel>thought\nHm<channel|> Hello "}
THOUGHT = {"role": "assistant", "content": "So", "thinking": "Hm", "reasoning_content": "Hm"}
CHATS = [[USER], [SYSTEM, USER], [USER, REPLY, SYSTEM, USER], [SYSTEM, USER, THOUGHT, USER, USER]]


def prompts(source, chats, opens=True):
    template = ChatTemplate(source, {"bos_token": "<bos>"})
    settings = [{"enable_thinking": thinks, "add_generation_prompt": opens} for thinks in (False, True)]
    return [template.render(chat, variables) for chat in chats for variables in settings]


@pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")
@pytest.mark.parametrize("opens", [False, True])
def test_it_writes_what_googles_does(opens):
    googles, chats = Path(LLAMA_CPP, "models/templates/google-gemma-4-31B-it.jinja"), [*CHATS, [USER, THOUGHT]]
    assert prompts(gemma4_template(is_small=False), chats, opens) == prompts(googles.read_text(), chats, opens)


def test_two_replies_in_a_row_are_one_turn():
    assert "<|turn>model\nSoHello<turn|>" in prompts(gemma4_template(True), [[USER, THOUGHT, REPLY, USER]])[0]


def test_it_writes_what_ollama_does(request, tmp_path):
    with real_ollama(request.config, tmp_path) as ollama:
        for size in ("small", "large"):
            ollama.create(size, case("gguf-nine-heads").folder / "toy.gguf", f"RENDERER gemma4-{size}\nPARSER gemma4")
            expected = [ollama.prompt(size, chat, think=thinks) for chat in CHATS[:3] for thinks in (False, True)]
            assert prompts(gemma4_template(size == "small"), CHATS[:3]) == expected
