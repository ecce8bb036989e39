"""A GBNF grammar allows just its own texts, however llguidance's lexer would like to cut them."""

import itertools
import random

import pytest
from support.grammars import allowed_by

from tokenloom import ArgumentError
from tokenloom.grammar import lexemes
from tokenloom.grammar.grammars import from_grammar

LONGEST = 4
LETTERS = "abéè"  # the last two share their first byte
TEXTS = ["".join(each) for size in range(LONGEST + 1) for each in itertools.product(LETTERS, repeat=size)]
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2), "{0}": (0, 0)}


def allowed(grammar, texts):
    return allowed_by(from_grammar("grammar", grammar), texts)


def joined(left, right):
    return {a + b for a in left for b in right if len(a + b) <= LONGEST}


def expression(rng, depth):
    """Its GBNF, and a function from the rules' short texts to its own."""
    kind = rng.choice(["text", "text", "set", "rule", *(["sequence", "sequence", "choice", "count"] * 2) * bool(depth)])
    if kind in ("text", "set"):
        text = "".join(rng.choices(LETTERS, [3, 3, 1, 1], k=rng.randint(kind == "set", 2)))
        return (f'"{text}"', lambda _: {text}) if kind == "text" else (f"[{text}]", lambda _: set(text))
    if kind == "rule":
        name = rng.choice(["root", "x", "y"])
        return name, lambda rules: rules[name]
    (a, left), (b, right) = expression(rng, depth - 1), expression(rng, depth - 1)
    if kind == "sequence":
        return f"{a} {b}", lambda rules: joined(left(rules), right(rules))
    if kind == "choice":
        return f"({a} | {b})", lambda rules: left(rules) | right(rules)
    count, (least, most) = rng.choice(list(COUNTS.items()))

    def repeated(rules):
        powers = itertools.accumulate([left(rules)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return f"({a}){count}", repeated


def random_grammar(seed):
    rng = random.Random(seed)
    rules = {name: [expression(rng, 3), expression(rng, 1)] for name in ("root", "x", "y")}
    texts, before = dict.fromkeys(rules, frozenset()), None
    while texts != before:
        before, texts = texts, {name: one(texts) | other(texts) for name, ((_, one), (_, other)) in rules.items()}
    return "\n".join(f"{name} ::= {a} | {b}" for name, ((a, _), (b, _)) in rules.items()), texts["root"]


@pytest.mark.parametrize(("seeds", "steps"), [(range(100), lexemes._MOST_STEPS), (range(100, 130), 0)])
def test_random_grammars(monkeypatch, seeds, steps):
    monkeypatch.setattr(lexemes, "_MOST_STEPS", steps)
    for grammar, texts in map(random_grammar, seeds):
        assert allowed(grammar, TEXTS) == texts, grammar


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= n e\nn ::= [0-1]+\ne ::= "0" | "0" e', ["10", "100"], ["0", "11"]),
        ('root ::= x y\nx ::= "a" | "ab"\ny ::= "bc" | "(" y ")"', ["abc", "abbc", "a(bc)"], ["ac"]),
        ('root ::= start "b" a-b a_b A-b\nstart ::= "a"\na-b ::= "1"\na_b ::= "2"\nA-b ::= "3"', ["ab123"], ["ab111"]),
        (r'root ::= "\U0001F600\u00e9\x41\x7f\"\\/#" # a comment', ['😀éA\x7f"\\/#'], [""]),
        (r"root ::= [^\]a-c\n] [&&~-] .", ["d&\n", "é-😀"], ["]&a", "b~a", "\n&a", "dza"]),
        ('root ::=\n  "a"{,2}\n  | ( "b"\n  "c"{2,} )\n', ["", "aa", "bccc"], ["aaa", "bc"]),
    ],
)
def test_notation(grammar, good, bad):
    assert allowed(grammar, good + bad) == set(good)


def test_free_text_stays_one_lexeme_beside_spaces_that_must_be_split():
    grammar = 'root ::= ws (string | "[" root ("," root)* ws "]")\nstring ::= "\'" [^\']* "\'" ws\nws ::= " "*'
    assert allowed(grammar, ["[ 'a, ]' , ['']  ]", "['a]"]) == {"[ 'a, ]' , ['']  ]"}
    lark = from_grammar("grammar", grammar).lark
    assert all(line[0] in "LT" and "){0,}" in line for line in lark.splitlines() if r"\x{10ffff}" in line)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('a ::= "a"', "no rule named 'root'"),
        ('root ::= "a"\n  "b', "on line 2, at '\"b'"),
        ('root ::= ("a"', r"expected \)"),
        (r'root ::= "\d"', r"\\d is not an escape"),
        (r'root ::= "\U00110000"', "is not an escape"),
        (r'root ::= "\ud800"', "no character can match"),
        pytest.param("root ::= " + "[" * 190_000, "on line 1", id="unclosed sets"),
        ("root ::= [z-a]", "a range runs backwards"),
        ('root ::= "a"{3,2}', "a count runs backwards"),
        ("root ::= " + "(" * 65 + ")" * 65, "more than 64 deep"),
    ],
)
def test_mistakes(grammar, cause):
    with pytest.raises(ArgumentError, match=cause):
        from_grammar("grammar", grammar)
