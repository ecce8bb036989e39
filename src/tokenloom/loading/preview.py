"""What a model is, from its config and its tensors' headers. No weights are read."""

from dataclasses import dataclass

from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.loading.abilities import capabilities_of
from tokenloom.loading.assembly import Assembly
from tokenloom.loading.loader import assemble
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.routing import read_source
from tokenloom.loading.sources import ResolvedSource


@dataclass(frozen=True)
class Preview:
    files: ResolvedSource
    modified: int  # in seconds since 1970
    file_bytes: int
    format: str
    family: str
    parameters: int
    bits: int
    context_length: int
    capabilities: tuple[str, ...]


def preview(options: LoadOptions, runtime: Runtime) -> Preview:
    """Describes the model as `load` would make it. One on the hub is downloaded first."""
    files, checkpoint, described = read_source(options)
    assembly = assemble(options, checkpoint, described, runtime, files)
    kind, paths = files.layout
    stats = [path.stat() for path in paths]
    return Preview(
        files,
        modified=int(max(each.st_mtime for each in stats)),
        file_bytes=sum(each.st_size for each in stats),
        format="gguf" if kind == "gguf" else "safetensors" if paths[0].suffix == ".safetensors" else "pytorch",
        family=checkpoint.config.get("model_type"),
        parameters=assembly.parameters,
        bits=assembly.bits,
        context_length=assembly.context_length,
        capabilities=capabilities_of(checkpoint, assembly, files)
        if isinstance(assembly, Assembly)
        else ("completion",),
    )
