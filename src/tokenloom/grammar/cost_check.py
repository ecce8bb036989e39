"""Compiles a long grammar in a process of its own first, to refuse one that would hang or crash this process.

llguidance bounds most of its work, but it follows a chain of rules or $refs on its stack, and takes quadratic time and
memory over a long run of optional items. Neither can be stopped inside this process. A short grammar is safe from both.
"""

import json
import subprocess
import sys

from tokenloom.errors import ArgumentError, mention

SHORT = 6000  # characters
CPU_SECONDS = 3
_SCRIPT = """
import json, sys, threading
path, lark, seconds = json.load(sys.stdin)
sys.path[:] = path
from llguidance import LLMatcher, LLTokenizer
from tokenloom.system.limits import confine

def compile():
    LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(lark), log_level=0).compute_bitmask()

confine(seconds, 2**30)
threading.stack_size(2**21)  # a quarter of the usual
threading.Thread(target=compile).start()
"""


def check_cost(option: str, lark: str) -> None:
    if len(lark) <= SHORT:
        return
    job = json.dumps([sys.path, lark, CPU_SECONDS], default=str)
    try:
        trial = subprocess.run([sys.executable, "-I", "-c", _SCRIPT], input=job.encode(), capture_output=True)
    except OSError as error:
        raise ArgumentError(f"{mention(option)} is long, and no process would start to check it: {error}") from None
    if trial.returncode:
        raise ArgumentError(
            f"{mention(option)} cannot be used: its rules go too deep, or compiling it takes more than {CPU_SECONDS} "
            "seconds or 1 GB. Simplify it"
        )
