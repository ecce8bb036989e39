"""Uses every base dependency and instruction set on some models, and prints results that no install may change."""

import hashlib
import json
import os
import sys
import tempfile
from dataclasses import asdict

import tokenloom
from tokenloom import _native

TEXT = "Seventeen  weavers wove 1,024 naïve 😊 threads.\n\tDidn't they?"
CHAT = [{"role": "user", "content": TEXT}]
TEMPLATE = "{% for message in messages %}{{ message.role | upper }}: {{ message.content | tojson }}{% endfor %}"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
SAMPLED = {"seed": 1, "max_tokens": 24, "temperature": 1.1, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2}
WAYS = [{}, {"precision": "exact"}, {"cache_bits": 8}]


def numbers(source, **options):
    with tokenloom.load(source, **options) as model:
        logits = model.logits([3 + 7 * index % 300 for index in range(280)])
        replies = model.generate_many([TEXT, "A"], **SAMPLED)
    return [hashlib.sha256(logits).hexdigest(), [asdict(reply)["tokens"] for reply in replies]]


def words(source):
    with tokenloom.load(source, chat_template=TEMPLATE) as model:
        ids = model.encode(TEXT)
        answer = json.loads(model.generate(CHAT, json_schema=SCHEMA, seed=0).text)
        digits = model.generate(TEXT, regex="[1-9][0-9]{3}", seed=0).text
        assert list(answer) == ["ok"]
        assert 1000 <= int(digits) <= 9999
        return [ids, model.decode(ids), model.encode(CHAT), answer, digits, asdict(tokenloom.perplexity(model, ids))]


def tour(plain, *others):
    """The first model is not quantised."""
    results = {source: words(source) for source in (plain, *others)}
    with tempfile.TemporaryDirectory() as folder:
        results["quantised"] = numbers(tokenloom.quantize(plain, f"{folder}/out", method="nearest").path)
    loads = [(source, way) for source in (plain, *others) for way in WAYS]
    for isa in (name for name, runs in _native.instruction_sets().items() if runs):
        os.environ["TOKENLOOM_ISA"] = isa
        for source, way in loads + [(plain, {"bits": bits}) for bits in (2, 3, 4, 8)]:
            results[f"{source} {way} {isa}"] = numbers(source, **way)
    return results


if __name__ == "__main__":
    print(json.dumps(tour(*sys.argv[1:]), default=list))
