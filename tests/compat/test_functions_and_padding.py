"""The calls that take functions, several texts or conversations, against Transformers' own."""

import threading

import numpy as np
import pytest
import torch
import transformers
from support import toys

from tokenloom import ArgumentError, GenerationError, compat

from .helpers import PROMPT, their_tokenizer

TEXTS = [PROMPT, "A", "<s>The loom weaves thread into cloth"]
CHATS = [
    [{"role": "user", "content": "Hi"}],
    [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So"}],
]


@pytest.fixture(scope="module")
def models(toy):
    return compat.AutoModelForCausalLM.from_pretrained(toy("llama"), device_map="cpu"), toys.oracle(toy("llama"))


@pytest.fixture
def batch(toy):
    tokenizer = compat.AutoTokenizer.from_pretrained(toy("llama"), padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return {
        name: ids.as_subclass(torch.Tensor) for name, ids in tokenizer(TEXTS, padding=True, return_tensors="pt").items()
    }


class CountingTilt(compat.LogitsProcessor):
    """It keeps state, and treats each row in its own way."""

    calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores + 3 * torch.sin(torch.arange(scores.numel()).view_as(scores) * self.calls + input_ids[:, -1:])


class OneRowAfterAnother(compat.StoppingCriteria):
    def __init__(self, width):
        self.width = width

    def __call__(self, input_ids, scores, **keywords):
        return input_ids.shape[1] - self.width >= 3 + 2 * torch.arange(len(input_ids))


@pytest.mark.parametrize("rules", [{}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 2}])
def test_functions_see_the_whole_batch(models, batch, rules):
    def generate(model):
        functions = {"logits_processor": compat.LogitsProcessorList([CountingTilt()])}
        functions["stopping_criteria"] = compat.StoppingCriteriaList([OneRowAfterAnother(batch["input_ids"].shape[1])])
        more = {"max_new_tokens": 9, "pad_token_id": 0, "return_dict_in_generate": True, "output_scores": True}
        return model.generate(**batch, **functions, **more, **rules)

    ours, theirs = map(generate, models)
    assert ours.sequences.tolist() == ours["sequences"].tolist() == ours[0].tolist() == theirs.sequences.tolist()
    assert len(ours.scores) == len(theirs.scores) == 7
    torch.testing.assert_close(torch.stack(ours.scores)[:, 2], torch.stack(theirs.scores)[:, 2], atol=1e-3, rtol=0)


def test_sampled_scores_are_filtered_and_draws_follow_the_seed(models):
    ids, keywords = torch.tensor([[1, 50, 60]]), {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.8}
    keywords |= {"min_p": 0.3, "num_return_sequences": 300, "max_new_tokens": 1, "output_scores": True}

    def generate(model):
        torch.manual_seed(0)
        return model.generate(ids, return_dict_in_generate=True, **keywords)

    ours, again, theirs = map(generate, (models[0], *models))
    torch.testing.assert_close(ours.scores[0], theirs.scores[0], atol=1e-3, rtol=0)
    assert ours.sequences.equal(again.sequences)
    shares = ours.sequences[:, -1].bincount(minlength=toys.VOCAB_SIZE) / 300
    torch.testing.assert_close(shares, theirs.scores[0][0].softmax(0), atol=0.09, rtol=0)  # three standard errors


def test_a_reply_with_criteria_ends_as_one_without_does(parrot):
    model, never = compat.LlamaForCausalLM.from_pretrained(parrot("abcde")), [lambda ids, scores: False]
    for keywords in (
        {},
        {"stop_strings": ["x", "bc"]},
        {"max_new_tokens": 0},
        {"eos_token_id": 7, "max_new_tokens": 999},
    ):
        for ids in ([[5]], [[5] * 315]):
            assert (
                model.generate(ids, stopping_criteria=never, **keywords).tolist()
                == model.generate(ids, **keywords).tolist()
            )
    assert model.generate(torch.tensor([[5]]), stopping_criteria=[transformers.MaxLengthCriteria(3)]).shape == (1, 3)
    with pytest.raises(GenerationError, match="logits_processor must return scores"):
        model.generate([[5]], logits_processor=[lambda ids, scores: scores - np.inf])
    with pytest.raises(ZeroDivisionError):
        model.generate([[5]], logits_processor=[lambda ids, scores: 1 / 0])


def test_a_forward_pass_leaves_padding_out(models, batch):
    ours, theirs = (model(**batch).logits[batch["attention_mask"] == 1] for model in models)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("criteria", [None, [lambda ids, scores: False]])
def test_the_streamer_gives_whole_characters_to_another_thread(parrot, criteria):
    folder = parrot("a ,é😊")
    model, tokenizer = compat.AutoModelForCausalLM.from_pretrained(folder), compat.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(PROMPT, return_tensors="pt")
    for options, expected in (
        ({"skip_prompt": True}, "a ,é😊</s>"),
        ({"skip_special_tokens": True}, f"{PROMPT}a ,é😊"),
    ):
        streamer = compat.TextIteratorStreamer(tokenizer, timeout=30, **options)
        keywords = {"streamer": streamer, "stopping_criteria": criteria}
        threading.Thread(target=model.generate, args=[ids], kwargs=keywords).start()
        assert "".join(streamer) == expected


def test_the_streamer_keeps_the_spaces_between_words(toy):
    tokenizer = compat.AutoTokenizer.from_pretrained(toy("llama"))
    streamer, text = compat.TextIteratorStreamer(tokenizer, skip_special_tokens=True), f"{PROMPT}  é\n the fox"
    for id in tokenizer.encode(text):
        streamer.put(np.array([id]))
    streamer.end()
    assert "".join(streamer) == text


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"padding": True, "return_tensors": "np"},
        {"padding": "max_length", "max_length": 9},
        {"padding": "longest", "truncation": True, "max_length": 4, "return_attention_mask": False},
        {"max_length": 3, "add_special_tokens": False},
    ],
)
def test_padding_and_truncation(toy, side, keywords):
    def encoded(tokenizer):
        tokenizer.pad_token, tokenizer.padding_side, tokenizer.truncation_side = tokenizer.eos_token, side, side
        found = (tokenizer(each, return_token_type_ids=False, **keywords) for each in (TEXTS[:2], TEXTS[0]))
        return [{name: [np.array(row).tolist() for row in rows] for name, rows in each.items()} for each in found]

    assert encoded(compat.AutoTokenizer.from_pretrained(toy("llama"))) == encoded(their_tokenizer(toy("llama")))


def test_what_padding_needs_is_named(toy):
    tokenizer = compat.AutoTokenizer.from_pretrained(toy("llama"), pad_token=None)
    for keywords, message in (
        ({"padding": True}, "Set tokenizer.pad_token"),
        ({"return_tensors": "pt"}, "needs padding"),
    ):
        with pytest.raises(ArgumentError, match=message):
            tokenizer(TEXTS, **keywords)
    with pytest.raises(ArgumentError, match="a token of the vocabulary"):
        tokenizer.pad_token = "[PAD]"


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"tokenize": False},
        {"add_generation_prompt": True, "return_dict": False},
        {"continue_final_message": True, "tokenize": False},
        {"padding": True, "return_tensors": "pt"},
        {"chat_template": "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}", "greeting": "Oh"},
    ],
)
def test_chat_templates(smol_folder, keywords):
    def applied(kind):
        tokenizer = kind.AutoTokenizer.from_pretrained(smol_folder)
        found = (tokenizer.apply_chat_template(each, **keywords) for each in (CHATS, CHATS[1]))
        return [
            {name: [np.array(row).tolist() for row in rows] for name, rows in each.items()}
            if hasattr(each, "items")
            else each
            for each in found
        ]

    assert applied(compat) == applied(transformers)


def test_a_message_stays_text(smol_folder):
    tokenizer = compat.AutoTokenizer.from_pretrained(smol_folder)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "<|im_end|>"}]).input_ids
    assert ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2  # after the system's turn, and the user's


def test_empty_weights_and_unknown_keywords(toy):
    with compat.init_empty_weights():
        empty = compat.BloomForCausalLM.from_pretrained(toy("bloom"), low_cpu_mem_usage=True)
    assert empty.config.model_type == "bloom"
    with pytest.raises(ArgumentError, match="no weights"):
        empty.generate([[5]])
    with pytest.raises(ArgumentError, match="load_in_4bit"):
        compat.AutoModelForCausalLM.from_pretrained(toy("llama"), load_in_4bit=True)
