import random

from tokenloom.chat.replies.fences import abridged, is_in_code


def test_an_abridged_text_stands_for_the_whole_whatever_follows():
    rng, words = random.Random(0), ["```", "```", "~~~", "`", " ", "   ", "py", "x" * 150, "é", ". " * 70, "\n"]
    for _ in range(200):
        whole = short = ""
        for word in rng.choices(words, k=30):
            whole, short = whole + word, abridged(short + word)
            assert (is_in_code(short), short[-1]) == (is_in_code(whole), whole[-1]), whole
            assert len(short) <= 128
