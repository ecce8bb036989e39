"""Compiles the Triton kernels for a GPU that need not be there: `python -m support.compile_kernels 90 [all]`.

The real launchers are called with tensors on the CPU, under a driver that describes a GPU and launches nothing.
So the arguments are bound and specialised just as on a GPU. Prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from array import array
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from support import native
from support.gpu import KERNEL_FORMATS, random_packed
from tokenloom.backends import Work
from tokenloom.backends.torch.batch import ragged
from tokenloom.backends.torch.constants import HeadParams
from tokenloom.backends.torch.kernels.multiply import Target, launch, tilings
from tokenloom.backends.torch.ops import Epilogue, PagedLayer
from tokenloom.backends.torch.triton_ops import TritonOps
from tokenloom.models.architecture import Attention, Norm


def compile_instead_of_launching(capability):
    target, seen, run = GPUTarget("cuda", capability, 32), set(), JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
                file.write(kernel.asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
            facts = {"name": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "stack": stack}
            print(json.dumps(facts | {"constants": [a for a in args if type(a) in (int, bool)], "hash": kernel.hash}))

    JITFunction.run = compile_only


def products(format, dtype, every_way, gated=False, activation="none"):
    weight, _ = random_packed(np.random.default_rng(0), native.FORMATS[format], 64, 4096, "cpu")
    for tokens in (1, 2, 17, 65) if every_way else (1, 2, 65):
        found = tilings(tokens, weight, dtype == torch.float32)
        for way in found if every_way else found[:1] + found[-1:] * (tokens > 64):
            out, extra = torch.empty(tokens, 64 // (1 + gated)), activation != "none" and not gated
            scales = torch.empty(tokens, 1) if gated or extra else None
            to = Target(out, torch.empty(64), out, scales) if extra else Target(out.to(dtype), None, None, scales)
            launch(way, torch.zeros(tokens, 4096, dtype=dtype), weight, to, activation, gated)


def layer(dtype, cache_type, heads, key_heads, dim, alibi=False, extras=False):
    """`extras` are all that Llama's attention lacks."""
    pages, gain, norm = array("i", [0, 1]), torch.empty(heads * dim), Norm(None, 1e-5, centred=alibi)
    works = [Work(array("i", [0] * 20), pages, 0, count, 0, window_pages=pages) for count in (20, 1)]
    ops, own = TritonOps(None, ragged(works, torch.device("cpu"))), HeadParams(slopes=gain if alibi else None)
    attention = Attention((), None, heads, key_heads, dim, 0.1, interleaved=alibi)
    if extras:
        attention = replace(attention, soft_cap=50.0, gated=True, query_norm=norm, key_norm=norm, value_norm=norm)
        own = HeadParams(sinks=gain, gains=(gain,) * 3, window=512)
    mixer = PagedLayer(torch.empty(2, 2, 16, key_heads, dim, dtype=cache_type), own)
    qkv = torch.empty(21, (heads * (1 + extras) + 2 * key_heads) * dim, dtype=torch.float32 if extras else dtype)
    ops._attend(qkv, attention, mixer, None if alibi else torch.empty(21, dim // (1 + extras)), dtype)
    x = torch.empty(21, heads * dim)
    ops._normalise(x, norm, gain, gain if alibi else None, Epilogue(dtype, residual=x if extras else None))


def main(capability, everything=None):
    compile_instead_of_launching(int(capability))
    products("4-bit-zero-points", torch.float16, bool(everything), gated=True, activation="silu")
    layer(torch.float16, torch.float16, 32, 8, 128, extras=True)
    if everything:
        for format in KERNEL_FORMATS:
            products(format, torch.float16, False)
        for activation in ("gelu", "gelu_tanh", "relu", "relu2", "gelu_quick", "sigmoid", "tanh"):
            products("3-bit", torch.float32, False, activation=activation)
        layer(torch.float16, torch.float16, 32, 8, 128)
        for dim in (256, 512):
            layer(torch.bfloat16, torch.float16, 8, 1, dim, extras=True)
            layer(torch.float32, torch.float32, 8, 1, dim, extras=True)
        layer(torch.float32, torch.float32, 12, 12, 80, alibi=True)
        layer(torch.float32, torch.float16, 9, 3, 64)


if __name__ == "__main__":
    main(*sys.argv[1:])
