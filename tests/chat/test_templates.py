"""Chat templates render as in transformers, reach nothing else, and end."""

import subprocess
import sys
import tracemalloc

import pytest
import transformers
from support.chat_templates import tokenizer_with

import tokenloom
from tokenloom import ArgumentError
from tokenloom.chat.conversation import read_conversation
from tokenloom.chat.dialect import Dialect
from tokenloom.chat.template import MAX_SOURCE_CHARACTERS, ChatTemplate

HI = [{"role": "user", "content": "Hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "weigh", "arguments": {"what": "wöol", "kilos": [1, 2.5]}}}
CHAT = [
    {"role": "system", "content": " Be <brief> & é\n"},
    {"role": "user", "content": "{{ 7 * 7 }} %s", "name": None},
    {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning": "Hm"},
    {"role": "tool", "content": "3.5"},
    {"role": "assistant", "content": "<think>a</think>\n\nIt is "},
]
TOOLS = [{"type": "function", "function": {"name": "weigh", "parameters": {"z": {"type": "string"}, "a": {}}}}]
TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}{{ '<go>' if add_generation_prompt }}"


def render(template, messages=HI, **variables):
    """With no fitting, which would change what these templates are given."""
    dialect = Dialect(ChatTemplate(template, {"bos_token": "<s>", "eos_token": "</s>"}))
    return dialect.render(read_conversation(messages, (), {"add_generation_prompt": True} | variables))


@pytest.fixture(scope="module")
def theirs(toy):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(toy("gpt2"))
    return lambda template, messages, **variables: tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **{"add_generation_prompt": True} | variables
    )


@pytest.fixture(scope="module")
def shown(toy):
    def prompt(template, messages, /, **variables):
        tokenizer = tokenizer_with(toy("gpt2"), template)
        return tokenizer.decode(tokenizer.encode(messages, template_args=variables))

    return prompt


@pytest.mark.parametrize(
    "template",
    [
        TURNS,
        "{% for m in messages %}{% set ns = namespace(found=false) %}{% for n in messages[loop.index:] %}"
        "{% if not ns.found %}{{ n.role }}{% set ns.found = n.role == 'tool' %}{% endif %}{% endfor %}"
        "{% for n in messages %}{% if ns.found %}{% else %}{{ n.role }}{% endif %}{% endfor %}"
        "{% for n in messages %}{% if n.tool_calls %}{{ loop.index }}{% endif %}{% endfor %}"
        "{% for n in messages %}{% if loop.last %}{{ n.role }}{% endif %}{% endfor %}{% endfor %}",
        "{% for m in messages %}\n  {% generation %}{{ m.content }}{% endgeneration %}\n{% endfor %}{{ eos_token }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% elif loop.index > 3 %}{% break %}{% endif %}"
        "{{ m.role }}{{ loop.previtem.role }}{{ loop.cycle('a', 'b') }}{% else %}none{% endfor %}",
        "{{ strftime_now('%Y') }} {{ messages | tojson }} {{ tools | tojson(indent=4) }} {{ mood }}{{ unset }}",
        "{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}{{ messages | tojson(ensure_ascii=true) }}",
        "{% if documents is none %}{{ bos_token }}{% endif %}x\r\n  {#- note #}y\n",
        "{% for m in messages %}{{ 'content' in m }} {{ m.name is defined }} {{ m.reasoning_content }}{% endfor %}",
        "{% set ns = namespace(last=-1, text='') %}{% for m in messages[::-1] if m.role != 'tool' %}"
        "{% set ns.last = (messages | length - 1) - loop.index0 %}{% set ns.text = ns.text ~ m.role[:1] %}{% endfor %}"
        "{{ ns.last }}{{ ns.text }}{{ ns.last % 2 == 0 }}{{ 3 is odd }}{{ 7 // 2 / 2 }}{{ 2 ** 5 }}{{ '=' * 3 }}",
        "{{ messages[-1].content.split('</think>')[-1].lstrip('\\n') }}{{ messages[0]['content'] | trim | upper }}"
        "{{ messages[0].content.replace('<', '[').rstrip().endswith(('é', 'x')) }}{{ '-'.join(['a', 'b']) }}",
        "{{ messages | selectattr('role', 'equalto', 'assistant') | rejectattr('content') | list | length }}"
        "{{ messages | map(attribute='role') | unique | sort | map('capitalize') | join(', ') }}{{ [1, 2] | sum }}",
        "{% macro show(value, depth=0) %}{% if value is mapping %}{% for k, v in value | dictsort %}{{ '  ' * depth }}"
        "{{ k }}: {{ show(v, depth=depth + 1) | indent(2) }}\n{% endfor %}{% else %}{{ value }}{% endif %}"
        "{% endmacro %}{% for tool in tools %}{{ show(tool) }}{% endfor %}",
        "{% for k, v in messages[2].tool_calls[0].function.arguments.items() %}{{ k + '=' + v | string }}{% endfor %}"
        "{{ messages[2].get('content', 'none') }}{{ dict(a=1) }}{{ {'a': (1, none)} }}{{ '<' | safe + '<' }}",
        "{% set text %} a {{ mood }} {% endset %}{% filter trim %}{{ text }}{% endfilter %}"
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{{ '%s: %02d%%' % (mood, 7) }}{{ '%.2f' | format(1 / 3) }}{{ '{} {{{n:03d}}}'.format(mood, n=4) }}",
        "{{ (2 / 3) | round(2) }}{{ '12' | int + 1 }}{{ [3, 1] | min }}{{ unset | default('d') }}{{ 'ab' | reverse }}",
    ],
)
def test_templates_render_as_in_transformers(theirs, template):
    assert render(template, CHAT, mood="ok", tools=TOOLS) == theirs(template, CHAT, mood="ok", tools=TOOLS)


@pytest.mark.parametrize("messages", [HI, [CHAT[0], CHAT[1], CHAT[4], *HI]])
@pytest.mark.parametrize("variables", [{}, {"add_generation_prompt": False}, {"continue_final_message": True}])
def test_smols_template(smol_folder, messages, variables):
    ours = tokenloom.load_tokenizer(smol_folder)
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(smol_folder).apply_chat_template(
        messages, tokenize=False, **variables or {"add_generation_prompt": True}
    )
    assert ours.decode(ours.encode(messages, template_args=variables)) == expected


@pytest.mark.parametrize("template", [TURNS, TURNS.replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("content", ["It is", "It is \n", ""])
def test_continuing_the_final_message(theirs, shown, template, content):
    messages = [*HI, {"role": "assistant", "content": content}]
    expected = theirs(template, messages, continue_final_message=True, add_generation_prompt=False)
    assert shown(template, messages, continue_final_message=True) == expected
    assert messages[-1]["content"] == content


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        (TURNS, {"continue_final_message": True, "add_generation_prompt": True}, "Set one"),
        (TURNS, {"continue_final_message": "thinking"}, "True or False"),
        ("{{ messages[0].role }}", {"continue_final_message": True}, "drops or rewrites the last message"),
        (TURNS, {"tokenize": False}, "'tokenize' is not one of them"),
        (TURNS, {"messages": []}, "they are the prompt"),
        (TURNS, {"documents": [{"text": "Two years"}]}, "would leave out the documents"),
        (TURNS, {"tools": TOOLS}, "would leave out the tools"),
    ],
)
def test_arguments_that_cannot_be_honoured(shown, template, variables, message):
    with pytest.raises(ArgumentError, match=message):
        shown(template, HI, **variables)


def test_a_list_in_a_namespace_can_be_a_queue(shown):
    start = "{% set old = [1] %}{% set ns = namespace(ids=old) %}{% set _ = ns.ids.append(2) %}"
    assert shown(start + "{% set id = ns.ids.pop(0) %}{{ [id, ns.ids, old, _] }}", HI) == "[1, [2], [1], None]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for %}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "rejected the messages: roles must alternate"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ '\\ud800' }}", "lone surrogate"),
    ],
)
def test_a_bad_template_fails_chat_only(copy_of, template, message):
    folder = copy_of("llama")
    (folder / "chat_template.jinja").write_text(template)
    model = tokenloom.load(folder)
    assert model.generate("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    with pytest.raises(ArgumentError, match=message):
        model.generate(HI)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages['__class__'].__name__ }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ messages | map(attribute='__class__.__name__') | list }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (messages | select).gi_frame.f_globals }}",
        "{{ '{0.__class__}'.format(messages) }}",
        "{{ ('{0.__class__}' | attr('format'))(messages) }}",
        "{{ '{m.__class__}'.format_map({'m': messages}) }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ messages[0].update(role='x') }}",
        "{% include 'config.json' %}",
    ],
)
def test_a_template_cannot_reach_python(template):
    with pytest.raises(ArgumentError, match=r"SecurityError|plain fields|other files"):
        render(template)


def test_a_template_gets_llama_cpps_variables_only_for_the_messages_that_it_fails_on():
    template = "{{ tools is none }}{% if messages[0].role == 'system' %}{{ functions + '' }}{% endif %}"
    assert [render(template, messages) for messages in (HI, CHAT[:2])] == ["True", "False[]"]


def test_a_template_is_given_only_data(tmp_path):
    path = tmp_path / "made"
    with pytest.raises(ArgumentError, match="each value in template_args must be text"):
        render("{{ paths[0].touch() }}", paths=[path])
    with pytest.raises(ArgumentError, match="each value in message 0 must be text"):
        render("{{ messages[0].path.touch() }}", [HI[0] | {"path": path}])

    class Text(str):
        def touch(self):
            path.touch()

    with pytest.raises(ArgumentError, match="no attribute 'touch'"):
        render("{{ text.touch() }}", text=Text("a"))
    assert not path.exists()
    endless = []
    endless.append(endless)
    with pytest.raises(ArgumentError, match="nested more than 32 deep"):
        render("", value=endless)


def repeated(body, start="'ab'"):
    loops = "{% for i in range(99999) %}{% for j in range(99999) %}"
    return f"{{% set ns = namespace(x={start}) %}}{loops}{body}{{% endfor %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "template",
    [
        repeated(""),
        repeated("text " * 100),
        repeated("{{ ns.x }}", "'a' * 9999"),
        repeated("{% set ns.x = ns.x + ns.x %}"),
        repeated("{% set ns.x = ns.x ~ ns.x %}"),
        repeated("{% set ns.x %}{{ ns.x }}{{ ns.x }}{% endset %}"),
        repeated("{% set ns.x = [ns.x, ns.x] %}"),
        repeated("{% set ns.x = [ns.x] %}"),
        repeated("{% set ns.x = ns.x | tojson %}"),
        repeated("{% set ns.x = ns.x * ns.x %}", "3"),
        repeated("{% set ns.x = namespace(rest=ns.x, text='a' * 999999) %}"),
        repeated("{% if 'b' in ns.x %}{% endif %}", "'a' * 999999"),
        repeated("{% set y = ns.x[1:] %}", "'a' * 999999"),
        repeated("{% set y = ns.x[1:] %}", "[0] * 99999"),
        repeated("{% if 1 in ns.x %}{% endif %}", "[0] * 99999"),
        "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(0) }}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}",
        "{{ 'a' * 10 ** 9 }}",
        "{{ [0] * 10 ** 9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 1 | round(-(10 ** 9)) }}",
        "{{ ('a' * 30000).replace('a', 'b' * 30000) }}",
        "{{ ('a' * 30000) | replace('a', 'b' * 30000) }}",
        "{{ ('a' * 30000).join('b' * 30000) }}",
        "{{ range(30000) | join('b' * 30000) }}",
        "{{ ['a\\nb'] | map('indent', 10 ** 9) | list }}",
        "{{ [1] | tojson(indent=10 ** 9) }}",
        "{{ range(30000) | list | tojson(separators=('a' * 30000, ':')) }}",
        "{{ [1] | slice(10 ** 9) | list }}",
        "{{ ([[1]] * 50000) | sum(start=[]) }}",
        "{{ ('a' * 999999).strip('b' * 999999 + 'a') }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '%*d' | format(10 ** 9, 1) }}",
        "{{ '%999999999d' is odd }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10 ** 9) }}",
        "{{ ('{0}' * 30000).format('a' * 30000) }}",
        "{{ strftime_now('%999Y' * 99999) }}",
    ],
)
def test_a_template_is_stopped_before_it_takes_much(template):
    with pytest.raises(ArgumentError, match="was stopped"):
        render(template)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 9 }}",
        "{{ 'a' | center(10 ** 9) }}",
        "{{ 'a'.ljust(10 ** 9) }}",
        "{{ '\\t'.expandtabs(10 ** 9) }}",
        "{{ (1).to_bytes(10 ** 9) }}",
        "{{ [1] | batch(10 ** 8, 0) | list }}",
        "{{ lipsum(10 ** 6) }}",
        "{{ range(10 ** 8) | list }}",
        "{{ ('a' * 30000).replace('a', 'b' * 30000) }}",
        "{% autoescape 'a' * 10 ** 9 %}{% endautoescape %}",
        repeated("{{ ns.x }}", "'a' * 9999"),
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% if 1 %}" * 5000,
        "a" * (MAX_SOURCE_CHARACTERS + 1),
    ],
    ids=lambda template: template[:40],
)
def test_a_large_value_is_refused_before_it_is_made(template):
    render(TURNS)
    tracemalloc.start()
    try:
        with pytest.raises(ArgumentError):
            render(template)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20_000_000


def test_the_allowance_grows_with_the_chat_and_starts_afresh(theirs):
    looks_back = (
        "{% for m in messages %}{% set ns = namespace(n=0) %}{% for earlier in messages[:loop.index0] %}"
        "{% if earlier.role == m.role %}{% set ns.n = ns.n + 1 %}{% endif %}{% endfor %}{{ ns.n }}{{ m.content }}"
        "{% endfor %}"
    )
    messages = [{"role": role, "content": "word " * 1500} for role in ("user", "assistant") * 200]
    assert render(looks_back, messages) == theirs(looks_back, messages)
    template = ChatTemplate("{% for i in range(n) %}{{ 'a' * 9999 }}{% endfor %}", {})
    with pytest.raises(ArgumentError, match="was stopped"):
        template.render(HI, {"n": 9999})
    assert template.render(HI, {"n": 1}) == "a" * 9999


def test_jinja_is_imported_only_for_messages(toy):
    code = "import sys, tokenloom; tokenloom.load_tokenizer(sys.argv[1]).encode('Hi'); print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, toy("llama")], text=True) == "False\n"
