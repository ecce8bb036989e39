"""The command, with a model that says what it is told to, within any grammar. Nothing is computed.

The file that SCRIPT names has pairs of a cue and a reply. The last pair whose cue is in the prompt is used, so a reply
that waits for a tool's result shows that the result reached the model. A tilde gives way to a token that is imposed.
"""

import json
import os
from pathlib import Path

from tokenloom.backends import Choice, Outcome
from tokenloom.cli import main
from tokenloom.errors import GenerationError
from tokenloom.pipeline.pipeline import Pipeline


class Script:
    def __init__(self, codec):
        self._codec, self._path = codec, Path(os.environ["SCRIPT"])
        self._longest_first = sorted(
            (id for id in range(codec.size) if codec.bytes[id]), key=lambda id: -len(codec.bytes[id])
        )

    def _text(self, ids):
        return b"".join(self._codec.bytes[id] for id in ids)

    def _reply(self, work):
        if Script not in (known := work.sampling.prepared):
            prompt = self._text(work.tokens[: work.sampling.prompt_tokens]).decode()
            with self._path.with_suffix(".prompts").open("a") as log:
                print(json.dumps(prompt), file=log)
            known[Script] = [reply for cue, reply in json.loads(self._path.read_text()) if cue in prompt][-1].encode()
        return known[Script]

    def _choose(self, work, row):
        said = self._text(work.tokens[work.sampling.prompt_tokens : work.start + work.count - work.wanted + row + 1])
        left, width = self._reply(work)[len(said) :], len(work.allowed or b"") // work.wanted
        fitting = [id for id in self._longest_first if left.startswith(self._codec.bytes[id])]
        if left.startswith(b"~") and (mask := int.from_bytes(work.allowed or b"", "little")).bit_count() == 1:
            return Choice(mask.bit_length() - 1)
        for id in fitting or self._codec.end_ids:
            if not work.allowed or work.allowed[row * width + id // 8] >> id % 8 & 1:
                return Choice(id)
        raise GenerationError(f"The grammar refuses {left!r}")

    def step(self, batch):
        return [Outcome([self._choose(work, row) for row in range(work.wanted)]) for work in batch]


def scripted(pipeline, engine, codec, *rest, init=Pipeline.__init__):
    init(pipeline, engine, codec, *rest)
    engine.backend.step = Script(codec).step


if __name__ == "__main__":
    Pipeline.__init__ = scripted
    main()
