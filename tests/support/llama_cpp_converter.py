"""Runs llama.cpp's converter several times in one process. It has its own version of the gguf package.

The arguments are llama.cpp's source folder, and a JSON list of command lines. A failure is printed, and writes no file.
"""

import importlib
import json
import os
import subprocess
import sys
import traceback

SOURCE = os.environ.get("LLAMA_CPP")


def convert(commands):
    command = [sys.executable, "-B", __file__, SOURCE, json.dumps([[*map(str, each)] for each in commands])]
    assert not (failures := subprocess.run(command, capture_output=True, text=True, check=True).stdout), failures


def is_byte_level(folder):
    return "ByteLevel" in (folder / "tokenizer.json").read_text()


if __name__ == "__main__":
    sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    converter = importlib.import_module("convert_hf_to_gguf")
    # It knows a pre-tokenizer by a hash of the ids that a published vocabulary gives.
    text_model = importlib.import_module("conversion.base").TextModel
    text_model.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    text_model._set_vocab_glm = text_model._set_vocab_gpt2  # the same, but for special tokens that a toy lacks
    gemma4 = importlib.import_module("conversion.gemma").Gemma4Model
    own_vocabulary = gemma4.set_vocab
    gemma4.set_vocab = lambda self: self._set_vocab_gpt2() if is_byte_level(self.dir_model) else own_vocabulary(self)
    for arguments in json.loads(sys.argv[2]):
        sys.argv[1:] = arguments
        try:
            converter.main()
        except (Exception, SystemExit):
            print(arguments, traceback.format_exc())
