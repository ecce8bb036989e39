"""Checks an installed Tokenloom, with nothing else installed. cibuildwheel runs it on each wheel."""

import json
import os
import subprocess
import sysconfig
from pathlib import Path

from tokenloom import _native

COMMAND = Path(sysconfig.get_path("scripts"), "tokenloom")
QUESTION = ["HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"]


def reply(isa, threads):
    flags = f"--bits 8 --temperature 0 --max-tokens 12 --logprobs 3 --threads {threads} --json".split()
    output = subprocess.check_output([COMMAND, "generate", *QUESTION, *flags], env=os.environ | {"TOKENLOOM_ISA": isa})
    return json.loads(output)


if __name__ == "__main__":
    expected = reply("portable", 2)
    assert expected["text"] == "The capital of France is Paris.", expected["text"]
    for isa, runs in _native.instruction_sets().items():
        if runs and isa != "portable":
            assert reply(isa, 3)["tokens"] == expected["tokens"], f"{isa} does not give the portable kernels' bits"
    print(expected["text"])
