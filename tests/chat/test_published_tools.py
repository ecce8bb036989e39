"""A round of tool calls with each template in llama.cpp's source, which LLAMA_CPP may name.

The model's calls are the text that the template itself writes for them, in plain Jinja.
"""

import functools
import json
import random
import re
from datetime import datetime

import jinja2
import pytest
from support.actors import ASK, Actor, calls_of, parsed, shown, write_model
from support.chat_templates import published_folder, source_of
from support.tool_templates import INLINED, TOOLS, turn

from tokenloom import ArgumentError
from tokenloom.chat.dialect import Dialect
from tokenloom.chat.replies.conventions.detection import convention_of
from tokenloom.chat.template import ChatTemplate
from tokenloom.tokenizer import codec_of


def deepseek(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


# The templates, by how their calls start. The first of each line is checked without --full, in one vocabulary.
_BY_START = [
    (
        "<tool_call>",
        """Qwen-Qwen2.5-7B-Instruct Bielik-11B-v3.0-Instruct MiMo-VL Qwen-QwQ-32B Qwen-Qwen3-0.6B Reka-Edge
        NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use NousResearch-Hermes-3-Llama-3.1-8B-tool_use
        ibm-granite-granite-4.0 ibm-granite-granite-4.1
        LFM3 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3-Coder Qwen3.5-4B StepFun3.5-Flash""",
    ),
    (
        "<tool_call>",
        """GLM-4.6 GLM-4.7-Flash Spark2.5 inclusionai-ling-3.0-flash
        poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1 poolside-Laguna-XS.2""",
    ),
    ("<minimax:tool_call>", "MiniMax-M2"),
    ("<function", "openbmb-MiniCPM5-1B meetkai-functionary-medium-v3.1"),
    (deepseek("<|DSML|"), "deepseek-ai-DeepSeek-V3.2 deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731"),
    (
        deepseek("<|tool~calls~begin|>"),
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-V3.1 llama-cpp-deepseek-r1",
    ),
    (r"<\|tool_calls_section_begin", "Kimi-K2-Thinking Kimi-K2-Instruct moonshotai-Kimi-K2"),
    (r"<\|tool_call_start", "LFM2.5-8B-A1B LFM2.5-VL"),
    (
        "<TOOLCALL>|<tool_calls>|functools|<seed:tool_call>",
        """NVIDIA-Nemotron-Nano-v2 Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5 MiniMax-M1
        fireworks-ai-llama-3-firefunction-v2 ByteDance-Seed-OSS""",
    ),
    (r"<\|message_sep\|>\s*function call|<\|function_call\|>", "GigaChat3-10B-A1.8B GigaChat3.1-10B-A1.8B"),
    ("(?<=>>>)cut", "meetkai-functionary-medium-v3.2"),
    (" to=functions", "llm-jp-llm-jp-4.1-8b-thinking openai-gpt-oss-120b"),
    (
        r'\[TOOL_CALLS\]|<\|tool_call>|\{"name"',
        """mistralai-Ministral-3-14B-Reasoning-2512 Mistral-Small-3.2-24B-Instruct-2506
        mistralai-Mistral-Nemo-Instruct-2407 unsloth-mistral-Devstral-Small-2507 google-gemma-4-31B-it
        meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct meta-llama-Llama-3.3-70B-Instruct""",
    ),
]
STARTS = {name: start for start, names in _BY_START for name in names.split()}
# These write no calls, or lose their way at the third, so the calls are those of a relative.
BORROWED = {
    "LFM2-8B-A1B": "LFM2.5-VL",
    "LFM2.5-Instruct": "LFM2.5-VL",
    "ibm-granite-granite-3.3-2B-Instruct": "NVIDIA-Nemotron-Nano-v2",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "llama-cpp-deepseek-r1",
    **dict.fromkeys(
        ["HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct", "llama-cpp-rwkv-world"],
        "Qwen-Qwen2.5-7B-Instruct",
    ),
}
QUICK = {names.split()[0] for _, names in _BY_START} | {"LFM2-8B-A1B", "ibm-granite-granite-3.3-2B-Instruct"}
ONE_CALL = re.compile("GigaChat|meta-llama|gpt-oss")

# None of these is for a family that runs natively.
REFUSED = {
    "Apertus-8B-Instruct": "its calls and their results share a turn",
    "Cohere2MoE": "an answer has markers of its own",
    "CohereForAI-c4ai-command-r-plus-tool_use": "nothing ends a turn of calls",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "an answer has markers of its own",
    "IFM-K2-Horizon": "it takes no turn without thinking",
    "Kimi-K3": "thinking and answers have markers of their own",
    "MiniMax-M3": "keys are the names of tags, at any depth",
    "muse-glimmer": "each message names its recipient",
    "muse-spark": "each message names its recipient",
    "tencent-Hy3": "thinking has markers of its own",
    "thinkingmachines-Inkling": "an answer has markers of its own",
    "thinkingmachines-Inkling-2-Small": "an answer has markers of its own",
    "upstage-Solar-Open-100B": "an answer has markers of its own",
}
NOT_FOR_CHAT = {  # speech and translation
    *("MiniMaxAI-MiniMax-Music3-tts", "Qwen3-ASR", "Zyphra-ZONOS3-Mini-tts", "google-translategemma-4b-it"),
    *("hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts"),
}

TURN_ENDS = [
    *("<|im_end|>", "</s>", "<|eot_id|>", "<|eom_id|>", "<|observation|>", "<|end_of_text|>", "<|call|>", "[e~["),
    *("<SPECIAL_12>", "<seed:eos>", "<|role_end|>", "</assistant>", "<end_of_sentence>", "<sep>", "<|tool_response>"),
    *("\n<|end|>", "<|message_sep|>\n\nfunction result", deepseek("<|end~of~sentence|>")),
]
MARKERS = """
    <think> </think> [THINK] [/THINK] <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>
    <minimax:tool_call> </minimax:tool_call> <function </function> <param </param> <TOOLCALL> </TOOLCALL>
    <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|>
    <|tool_call_end|> <|tool_call_start|> <|tool_call|> <|function_call|> [TOOL_CALLS] [ARGS] [CALL_ID]
    <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|tool_call> <tool_call|> <|"|>
""".split()  # noqa: SIM905
MARKERS += ["<|message_sep|>\n\n", "<|role_sep|>\n", deepseek("|DSML|"), deepseek("<|tool~sep|>")]
MARKERS += [deepseek(f"<|tool~{part}~{edge}|>") for part in ("call", "calls") for edge in ("begin", "end")]

PLAIN = {"code": "007", "count": 7, "fine": True, "note": "é\n(a, b)", "size": {"h": -1.5, "w": 2}, "tags": ["a", "b"]}
AWKWARD = PLAIN | {"note": " it's \"o}]\n\\,<l & "}
SPARSE = {"code": "true", "count": 1, "note": None}
THINK = {"enable_thinking": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Toys in which the markers are ordinary text, and special tokens."""

    def write(special):
        tokens = ["<|observation|>", "<|eom_id|>", *MARKERS * special]
        return write_model(tmp_path_factory.mktemp("toy"), dict.fromkeys(tokens, True))

    return functools.cache(write)


@functools.cache
def compiled(name):
    jinja = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False, default=list)
    jinja.globals.update(
        strftime_now=datetime(2026, 1, 2).strftime, bos_token="<s>", eos_token="</s>", functions="", datetime=""
    )
    return jinja.from_string(source_of(name).replace("endgeneration", "endif").replace("- generation", "- if true"))


def written(name, *calls):
    """The calls as the template writes them, without what ends the turn."""
    source, message = BORROWED.get(name, name), turn(*calls)
    for index, call in enumerate(message["tool_calls"]):
        call["id"] = f"abcDEF12{index}"
        if "v3.2" in name:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "RESULT"} for call in message["tool_calls"]]
    messages = [{"role": "user", "content": "QUESTION"}, message, *results]
    text = compiled(source).render(messages=messages, tools=[{"type": "function", "function": INLINED}])
    text = text.partition("QUESTION")[2]
    text = text[re.search(STARTS[source], text).start() :]
    text = text[: min(text.index(end) for end in TURN_ENDS if end in text)].rstrip()
    return text.replace("<TOOLCALL>", "<|tool_call|>").replace("</TOOLCALL>", "") if "granite-3" in name else text


def thinking(name, prompt):
    """What a model says before its answer, given how its prompt ends, and the thinking in that."""
    if "<|channel|>" in source_of(name):
        return "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "Hm."
    if "Apriel" in name:
        return "Here are my reasoning steps:\n" * ("1.5" in name) + "Hm.\n[BEGIN FINAL RESPONSE]\n", "Hm."
    for opener, closer in [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")]:
        if closer in source_of(name) and not prompt.rstrip().endswith(closer):
            line = "\n" * (name == "GLM-4.6")
            return (line + opener) * (not prompt.rstrip().endswith(opener)) + f"Hm.{closer}{line}", "Hm."
    return "", ""


def compact(text):
    return re.sub(r"\s|\\n", "", text).replace("'", '"')


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", [*STARTS, *BORROWED])
def test_a_round_of_calls(request, folders, name, special):
    if not ((special and name in QUICK) or request.config.getoption("full")):
        pytest.skip("needs --full")
    actor = Actor(folders(special), source_of(name))
    if "Devstral" in name:  # its own system message would fill the toy's window
        actor.say = functools.partial(actor.say, prompt=[{"role": "system", "content": "Be brief."}, *ASK])
    options = {"tools": TOOLS, "template_args": THINK}
    prompt = shown(actor.model, ASK, **options)
    assert all(word in prompt for word in ("cut", "wait", "tags"))
    lead, thought = thinking(name, prompt)
    several = not ONE_CALL.search(name)

    calls = [("cut", AWKWARD), *[("wait", {}), ("cut", SPARSE)] * several]
    reply = actor.say(lead + written(name, *calls), random.Random(name), **options)
    assert (reply.reasoning, reply.text, parsed(reply), reply.finish_reason) == (thought, "", calls, "tool_calls")
    assert sum(bool(piece.tool_calls) for piece in actor.pieces) > 15

    calls[0] = ("cut", PLAIN)
    every, one = lead + written(name, *calls), lead + written(name, ("cut", SPARSE))
    wrong = lead + written(name, ("cut", SPARSE | {"count": 100}))
    reply = actor.say(every, tool_choice="required", **options)
    assert (reply.reasoning, reply.text, parsed(reply), reply.finish_reason) == (thought, "", calls, "tool_calls")
    named = [actor.can_say(text, tool_choice={"name": "cut"}, **options) for text in (one, wrong, every)]
    assert named == [True, False, not several]
    strict = options | {"tools": [TOOLS[0] | {"strict": True}, TOOLS[1]]}
    header = "all\n" if "v3.2" in name else "<|channel|>final<|message|>" if "analysis<|message|>" in lead else ""
    assert [actor.can_say(text, **strict) for text in (one, wrong)] == [True, False]
    assert actor.say(f"{lead}{header}It is [3] < 4.", **strict).text == "It is [3] < 4."

    ours = turn(*calls_of(reply), content="Let me see.") | {"reasoning_content": reply.reasoning, "thinking": None}
    results = [{"role": "tool", "tool_call_id": f"id{at}", "content": f"Result {at}"} for at in range(len(calls))]
    ids = actor.model.encode([*ASK, ours, *reversed(results)], **options)
    history = actor.model.decode(ids)
    order = [*map(int, re.findall(r"Result (\d)", history))]
    shows_ids = name in ("Mistral-Small-3.2-24B-Instruct-2506", "mistralai-Mistral-Nemo-Instruct-2407")
    assert order == sorted(range(len(calls)), reverse=shows_ids)
    assert "Let me see." in history
    theirs = written(name, *calls)
    assert re.search(re.sub(r"abcDEF12\d", r"\\w+", re.escape(compact(theirs))), compact(history)), history
    for token in MARKERS * special:
        assert (codec_of(actor.model).token_to_id(token) in ids) >= (token in theirs), token


def test_every_template_is_accounted_for():
    names = {path.stem for path in published_folder().glob("*.jinja")}
    assert names == {*STARTS, *BORROWED, *REFUSED, *NOT_FOR_CHAT}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_learnt_is_refused(request, name):
    if not (name == "tencent-Hy3" or request.config.getoption("full")):
        pytest.skip("needs --full")
    with pytest.raises(ArgumentError, match="in a way that tools cannot read"):
        convention_of(Dialect(ChatTemplate(source_of(name), {"bos_token": "<s>", "eos_token": "</s>"})))


@pytest.fixture(scope="module")
def actor_for(folders):
    return functools.cache(lambda name: Actor(folders(True), source_of(name)))


def lfm(text):
    return "LFM2-8B-A1B", f"<|tool_call_start|>[cut({text})]<|tool_call_end|>"


KIMI_CALL = '<|tool_call_begin|>functions.cut:12<|tool_call_argument_begin|>{"count": 7}'
DSML = deepseek('<|DSML|function_calls><|DSML|invoke name="cut">%s</|DSML|invoke></|DSML|function_calls>')
DSML_ARGUMENT = deepseek('<|DSML|parameter name="%s" string="%s">null</|DSML|parameter>')


@pytest.mark.parametrize(
    ("name", "said", "meant"),
    [
        (*lfm(r'code="a\n\t\"b\" \d\x41\U0001f600\u00e9"'), {"code": 'a\n\t"b" \\dA😀é'}),
        (*lfm("code='print('a', 'b')', note='''x\"'y''' ,"), {"code": "print('a', 'b')", "note": "x\"'y"}),
        (*lfm("fine = true, x=[None, {'a': 'it\\'s\\x00'}]"), {"fine": True, "x": [None, {"a": "it's\0"}]}),
        (*lfm("count='7', code=[1], note=celsius"), {"count": 7, "code": "[1]", "note": "celsius"}),
        ("LFM2-8B-A1B", "<|tool_call_start|>" + "[cut(count=7)]<|tool_call_end|>" * 2, {"count": 7}),
        ("LFM2-8B-A1B", '<|tool_call_start|>[{"name": "cut", "arguments": {"count": 7}}]', {"count": 7}),
        ("ibm-granite-granite-3.3-2B-Instruct", '[{"name": "cut", "arguments": {"count": 7}}]', {"count": 7}),
        ("Kimi-K2-Thinking", KIMI_CALL, {"count": 7}),
        ("Kimi-K2-Thinking", f"<think>Hm.{KIMI_CALL}", {"count": 7}),
        ("Kimi-K2-Thinking", f"<|tool_calls_section_begin|>{KIMI_CALL.replace('functions.', '')}", {"count": 7}),
        (
            "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
            deepseek(
                '<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>cut\n{"count": 7}```<|tool~call~end|>'
            ),
            {"count": 7},
        ),
        (
            "deepseek-ai-DeepSeek-V3.2",
            DSML % (DSML_ARGUMENT % ("note", "true") + DSML_ARGUMENT % ("x", "false")),
            {"note": "null", "x": None},
        ),
        ("GLM-4.6", "<tool_call>cut</tool_call><|observation|>More", {}),
        ("GLM-4.6", "<tool_call>cut<arg_key>code</arg_key><arg_value>\na\n</arg_value></tool_call>", {"code": "\na\n"}),
        (
            "openbmb-MiniCPM5-1B",
            '<function name="cut"><param name="code"><![CDATA[<a></param>]]></param></function>',
            {"code": "<a></param>"},
        ),
        (
            "llm-jp-llm-jp-4.1-8b-thinking",
            "<|channel|> analysis<|message|> Hm.<|end|><|start|> assistant to=functions.cut<|channel|> commentary "
            '<|constrain|>  json<|message|> {"code": "a", "count": 7}',
            {"code": "a", "count": 7},
        ),
    ],
)
def test_calls_as_real_models_write_them(actor_for, name, said, meant):
    """These habits are known from llama.cpp's tests and vLLM's parsers."""
    for options in [{}, *[{"tool_choice": "required"}] * ("llm-jp" in name)]:
        reply = actor_for(name).say(said, tools=TOOLS, **options)
        assert (reply.reasoning, reply.text, parsed(reply)) == ("Hm." * ("Hm." in said), "", [("cut", meant)])


@pytest.mark.parametrize(
    ("name", "said", "text"),
    [
        ("LFM2-8B-A1B", "See [cut](url), or [cut(count=7)]", None),
        (*lfm("7"), None),
        ("GLM-4.6", "Write <tool_call>cut and its arguments.", None),
        ("GigaChat3-10B-A1.8B", "It is 3.<|message_sep|>\n\n", "It is 3."),
        ("llm-jp-llm-jp-4.1-8b-thinking", "<|channel|> final<|message|>  It is 3.", " It is 3."),
        ("meetkai-functionary-medium-v3.2", "all\n>>> print(3)", ">>> print(3)"),
    ],
)
def test_answers_as_real_models_write_them(actor_for, name, said, text):
    for options in [{"tools": TOOLS}, *[{}] * ("GigaChat" not in name and text is not None)]:
        reply = actor_for(name).say(said, **options)
        assert (reply.text, reply.tool_calls) == (text or said, [])


def test_text_and_calls_in_one_reply(actor_for):
    functionary = actor_for("meetkai-functionary-medium-v3.2")
    for tools in (TOOLS, [TOOLS[0] | {"strict": True}, TOOLS[1]]):
        reply = functionary.say("all\nLet me see.>>>wait\n{}", tools=tools)
        assert (reply.text, calls_of(reply)) == ("Let me see.", [("wait", "{}")])
    assert functionary.say("all\n4", regex="[0-9]").text == "4"
    reply = actor_for("LFM2-8B-A1B").say("<|tool_call_start|>[wait()]<|tool_call_end|>Let me see.", tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("Let me see.", [("wait", "{}")])


@pytest.mark.parametrize("shows_id", [False, True])
def test_kimis_results_name_their_calls(folders, shows_id):
    """Moonshot's later templates write a call's id in place of its name, so the id must hold the name."""
    source = source_of("moonshotai-Kimi-K2")
    if shows_id:
        source, changes = re.subn(r"formatted_id = .*string", "formatted_id = tool_call.id", source)
        assert changes == 1
    round = [turn(("wait", {})), {"role": "tool", "tool_call_id": "id0", "content": "3"}]
    prompt = shown(Actor(folders(True), source).model, [*ASK, *round, *round], tools=TOOLS)
    assert re.findall(r"functions\.wait:(\d)", prompt) == list("0011" if shows_id else "0000")
