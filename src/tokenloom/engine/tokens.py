"""From a back end's choices to the Tokens that users see."""

from collections.abc import Sequence

from tokenloom.backends import Choice
from tokenloom.results import Token
from tokenloom.text.codec import Codec


def to_token(choice: Choice, codec: Codec) -> Token:
    def token(id: int, logprob: float, *listings: Sequence[tuple[int, float]]) -> Token:
        data = codec.bytes[id]
        return Token(
            id, data.decode(errors="replace"), data, logprob, *([token(*c) for c in each] for each in listings)
        )

    return token(choice.id, choice.logprob, choice.top, choice.sampled_from)
