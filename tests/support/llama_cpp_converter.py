"""Runs llama.cpp's converter several times in one process. It has its own version of the gguf package.

The arguments are llama.cpp's source folder, and a JSON list of command lines. A failure is printed, and writes no file.
"""

import importlib
import json
import sys
import traceback

if __name__ == "__main__":
    sys.path[:1] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    converter = importlib.import_module("convert_hf_to_gguf")
    # It knows a pre-tokenizer by a hash of the ids that a published vocabulary gives.
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    for arguments in json.loads(sys.argv[2]):
        sys.argv[1:] = arguments
        try:
            converter.main()
        except (Exception, SystemExit):
            print(arguments, traceback.format_exc())
