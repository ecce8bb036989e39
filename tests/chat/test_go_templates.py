"""Go templates as Jinja. With --full, a real Ollama is asked for the prompts that are expected here."""

import random
from datetime import date, datetime, timedelta

import pytest
from support.format_cases import case
from support.ollama import real_ollama

from tokenloom import ArgumentError
from tokenloom.chat.go_templates import to_jinja
from tokenloom.chat.go_templates.lexer import UntranslatableError
from tokenloom.chat.template import ChatTemplate


def chat(*texts):
    roles = {"S": "system", "U": "user", "A": "assistant", "T": "tool"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


def render(source, messages, **variables):
    return ChatTemplate(to_jinja(source, add_bos=False), {}).render(messages, variables)


# Its keys are in Go's order, so that Ollama's JSON is the same.
PROPERTIES = {
    "a": {"type": "string", "description": "An é", "enum": ["x", "y"]},
    "b": {"type": ["integer", "null"]},
    "c": {"anyOf": [{"type": "array"}, {"type": "boolean"}]},
}
PARAMETERS = {"type": "object", "required": ["a"], "properties": PROPERTIES}
TOOL = {"type": "function", "function": {"name": "f", "description": "Does f", "parameters": PARAMETERS}}
CALL = {"id": "c1", "function": {"name": "f", "arguments": {"a": "x", "b": 2, "c": True}}}
ROUND = [*chat("U1"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, *chat("T1", "T2")]
TOOL_JSON = (
    '{"type":"function","function":{"name":"f","description":"Does f","parameters":{"type":"object","required":["a"],'
    '"properties":{"a":{"type":"string","description":"An é","enum":["x","y"]},"b":{"type":["integer","null"]},'
    '"c":{"anyOf":[{"type":"array"},{"type":"boolean"}]}}}}}'
)
BY_TURNS = "{{ if .System }}<s>{{ .System }}{{ end }}{{ if .Prompt }}<u>{{ .Prompt }}{{ end }}<a>{{ .Response }}</a>\n"
TURNS = """
{{- $user := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "user" }}{{ $user = $i }}{{ end }}{{ end -}}
{{/* a comment with }} in it */ -}}
{{ with .System }}[{{ . }}]{{ else }}[none]{{ end }}
{{- range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "system" }}{{ continue }}
  {{- else if eq .Role "user" "tool" }}<u{{ if eq $i $user }}!{{ end }}>{{ .Content }}</u>
  {{- else }}<a>{{ .Content }}{{ if not $last }}</a>{{ end }}
  {{- end }}
  {{- if and $last (ne .Role "assistant") }}<a>{{ end }}
{{- end }}"""
THINKS = "{{ .IsThinkSet }} {{ .Think }} {{ range .Messages }}{{ .Thinking }}{{ .Content }}{{ end }}"
WITH_TAGS = THINKS + "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"

PROPERTIES_AS_T = "{{ $t := (index .Tools 0).Function.Parameters.Properties }}"

# A template, the messages, the other fields of Ollama's request, and the prompt.
CASES = {
    "by turns": (BY_TURNS, chat("S1", "U1", "A1", "U2"), {}, "<s>S1<u>U1<a>A1</a>\n<u>U2<a>"),
    "by turns, left open": (BY_TURNS, chat("U1", "U2", "S1", "A1"), {}, "<u>U1\n\nU2<a></a>\n<s>S1<a>A1"),
    "no response": ("Q: {{ .Prompt }} A: ", chat("U1", "A1", "U2"), {}, "Q: U1 A: A1Q: U2 A: "),
    "messages": (TURNS, chat("S1", "U1", "A1", "S2", "U2"), {}, "[S1\n\nS2]<u>U1</u><a>A1</a><u!>U2</u><a>"),
    "joined, left open": (TURNS, chat("U1", "U2", "A1"), {}, "[none]<u!>U1\n\nU2</u><a>A1"),
    "scopes": (
        '{{ $x := "a" }}{{ range .Messages }}{{ $x := .Content }}{{ $x }}{{ break }}{{ else }}no{{ end }}{{ $x }}'
        '{{ range .Messages }}{{ $x = . }}{{ end }}{{ $x.Role }}{{ with $y := .System }}{{ $y }}{{ else with "z" }}'
        "{{ . }}{{ end }}{{ range slice .Messages 0 0 }}no{{ else }}empty{{ end }}",
        chat("U1", "A1", "U2"),
        {},
        "U1auserzempty",
    ),
    "functions": (
        '{{ (index .Messages 1).Content | printf "%s %d%% %q" "\\u00e9\\t" (len .Messages) }}|{{ or .System `a\\n` }}|'
        '{{ print "n" 3 "}}" }}|{{ ge (len .Messages) 3 | not }}|{% raw %} {# \\ "\r\n',
        chat("U1", "A1", "U2"),
        {},
        'é\t 3% "A1"|a\\n|n3}}|false|{% raw %} {# \\ "\r\n',
    ),
    "tools as JSON": (
        "{{ .Tools }}{{ range .Tools }}{{ json . }}{{ end }}{{ len .Messages }}",
        chat("U1"),
        {"tools": [TOOL]},
        f"[{TOOL_JSON}]{TOOL_JSON}1",
    ),
    "fields of tools": (
        "{{ range .Tools }}{{ .Type }} {{ with .Function }}{{ .Name }} {{ .Parameters.Type }} "
        "{{ .Parameters.Required }}{{ range $name, $p := .Parameters.Properties }};{{ $name }}={{ $p.Type }},"
        "{{ len $p.Type }},{{ $p.Enum }},{{ $p | toTypeScriptType }}{{ end }}{{ end }}{{ end }}{{ len .Messages }}",
        chat("U1"),
        {"tools": [TOOL]},
        "function f object [a];a=string,1,[x y],string;b=[integer null],2,[],number | null;c=,0,[],any[] | boolean1",
    ),
    "calls": (
        "{{ len .Tools }}{{ range .Messages }}<{{ .Content }}{{ range .ToolCalls }}{{ .ID }} {{ .Function.Name }}"
        "{{ .Function.Arguments }}{{ range $k, $v := .Function.Arguments }} "
        "{{ $k }}={{ $v }}{{ end }}{{ end }}>{{ end }}",
        ROUND,
        {"tools": [TOOL]},
        '1<U1><c1 f{"a":"x","b":2,"c":true} a=x b=2 c=true><T1><T2>',
    ),
    "thinking by default": (WITH_TAGS, chat("U1"), {}, "true true U1"),
    "thinking off": (WITH_TAGS, chat("U1"), {"think": False}, "true false U1"),
    "no thinking": (THINKS.replace("{{ .Thinking }}", ""), chat("U1"), {}, "false false U1"),
}


@pytest.mark.parametrize("name", CASES)
def test_prompts(name):
    source, messages, fields, expected = CASES[name]
    variables = {key.replace("think", "enable_thinking"): value for key, value in fields.items()}
    assert render(source, messages, **variables) == expected


def test_ollama_writes_the_same_prompts(request, tmp_path):
    with real_ollama(request.config, tmp_path) as ollama:
        ollama.create("toy", case("gguf-nine-heads").folder / "toy.gguf")
        found = {}
        for name, (source, messages, fields, _) in CASES.items():
            ollama.post("create", {"model": "toy", "from": "toy", "template": source})
            found[name] = ollama.prompt("toy", messages, **fields)
    assert found == {name: each[-1] for name, each in CASES.items()}


def test_a_result_is_named_after_its_call():
    messages = [*ROUND[:2], {"role": "tool", "content": "T1", "tool_call_id": "c1"}]
    assert render("{{ range .Messages }}{{ .ToolName }}{{ end }}", messages) == "f"


def test_a_long_chat():
    texts = [f"{role}{turn}" for turn in range(100) for role in "UUA"]
    expected = "".join(f"U{turn}\n\nU{turn},A{turn}," for turn in range(100))
    assert render("{{ range .Messages }}{{ .Content }},{{ end }}", chat(*texts)) == expected


def test_a_level_of_thinking():
    source = "{{ .ThinkLevel }}{{ range .Messages }}{{ .Thinking }}{{ end }}"
    assert [render(source, chat("U1"), **given) for given in ({}, {"reasoning_effort": "low"})] == ["medium", "low"]


def test_dates():
    template = ChatTemplate(to_jinja("{{ currentDate }} {{ yesterdayDate }}", add_bos=False), {})
    for today in (date(2100, 3, 1), date(2027, 3, 1), *(date(2028, m, d) for m in range(1, 13) for d in (1, 10))):
        template.now = datetime.fromordinal(today.toordinal())
        assert template.render(chat("U1"), {}) == f"{today} {today - timedelta(1)}"


@pytest.mark.parametrize("source", ["{{ .Prompt }}!", "<s>{{ .Prompt }}!"])
def test_there_is_one_bos(source):
    assert ChatTemplate(to_jinja(source, add_bos=True), {"bos_token": "<s>"}).render(chat("U1"), {}) == "<s>U1!"


def test_no_turn_is_opened_after_the_assistants():
    with pytest.raises(ArgumentError, match="cannot open a turn"):
        render(TURNS, chat("U1", "A1"), add_generation_prompt=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ .Prompt", "an unclosed action"),
        ("{{ if .System }}", "if with no end"),
        ("{{ end }}", "an end that closes nothing"),
        ("{{ .Novel }}", r"the field \.Novel"),
        ("{{ $x }}", r"the variable \$x"),
        ('{{ define "x" }}{{ end }}', "define"),
        ("{{ html .Prompt }}", "html"),
        ("{{ slice .Prompt 1 }}", "slice"),
        ("{{ .Messages }}", "a whole message"),
        ('{{ printf "%5s" .Prompt }}', "printf"),
        ("{{ print 1 2 }}", "print"),
        ("{{ break }}", "break"),
        ("{{ if true }}" * 2000, "blocks more than"),
        ("{{ " + "(" * 2000 + " }}", "parentheses more than"),
        ("{{ true" + " | not" * 2000 + " }}", "neither one value"),
        (PROPERTIES_AS_T + "{{ " + "len (index $t (" * 15 + "1" + ")).Type" * 15 + " }}", "too long"),
        ("{{ (1)" + ".a" * 5000 + " }}", "too long"),
    ],
    ids=range(17),
)
def test_what_cannot_be_translated(source, message):
    with pytest.raises(UntranslatableError, match=message):
        to_jinja(source, add_bos=False)


def test_a_damaged_template_renders_or_is_refused():
    rng, outcomes = random.Random(0), set()
    for _ in range(300):
        source, messages, *_ = rng.choice(list(CASES.values()))
        at = rng.randrange(len(source))
        source = source[:at] + rng.choice([*'{}()|.$"`\\-,=0 ', "", "end", ":="]) + source[at + rng.randrange(4) :]
        try:
            translated = to_jinja(source, add_bos=False)
            outcomes.add("translated")
            if rng.random() < 0.1:
                ChatTemplate(translated, {}).render(messages, {"tools": [TOOL]})
        except (UntranslatableError, ArgumentError):
            outcomes.add("refused")
    assert len(outcomes) == 2
