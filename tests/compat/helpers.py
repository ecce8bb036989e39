"""What the tests of the five layers share."""

from itertools import pairwise

import torch
import transformers
from support import toys
from support.steps import engine_of

PROMPT = "Hello world, the quick"
EOS = 2


def their_tokenizer(folder):
    """Runs the folder's tokenizer.json as it is written."""
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **specials)


def greedy(oracle, ids, count, **keywords):
    """The new ids, from transformers."""
    ids = torch.tensor([ids])
    keywords |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return oracle.generate(ids, **keywords)[0, ids.shape[1] :].tolist()


def write_parrot(folder, ids):
    """Makes a Llama toy's folder into a model that follows each of `ids` with the next, and anything else with the
    first. No id but the last may come twice."""
    assert len(set(ids[:-1])) == len(ids) - 1
    model = toys.oracle(folder)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
        embedding[:, 0], head[ids[0], 0] = 1, 8
        for place, (id, following) in enumerate(pairwise(ids), 1):
            embedding[id, 0], embedding[id, place], head[following, place] = 0, 1, 8
    model.save_pretrained(folder)


def spell(folder, text):
    """The ids of a text, a byte each, in a Llama toy's vocabulary."""
    return their_tokenizer(folder).convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in text.encode()])


def count_steps(native, monkeypatch, fail_at=None):
    """A list that gains an item at each step of the engine. From step `fail_at` on they raise."""
    backend, steps = engine_of(native).backend, []
    step = backend.step

    def counted(*args):
        steps.append(args)
        if fail_at is not None and len(steps) >= fail_at:
            raise RuntimeError("the step failed")
        return step(*args)

    monkeypatch.setattr(backend, "step", counted)
    return steps
