"""The table of families in docs/models.md."""

import re
from pathlib import Path

from support import encoder_toys, toys
from tokenloom import models

PAGE = Path(__file__).parents[2] / "docs/models.md"
COLUMNS = ("Folder", "GPTQ, AWQ", "GGUF", "PyTorch", "Quantiser")
# The tests run every toy through every column. These have also run there with trained weights.
REAL = {"llama": ("Folder", "GGUF", "PyTorch", "Quantiser"), "gpt2": ("Folder", "GGUF", "Quantiser")}
REAL |= dict.fromkeys(("gpt_neox", "bert", "mpnet", "roberta"), ("Folder",))


def _owner(family):
    return next((each for each in family.__mro__ if vars(each).get("covers") and each.model_type), family)


def _row(family):
    """Makes the row of a family, of the subclasses that share it, and of the multimodal models that hold them."""
    members = [each for each in models.FAMILIES.values() if _owner(each) is family]
    names = {name for each in members for name in (each.model_type.removesuffix("_text"), each.multimodal) if name}
    toy_types = {model_type for model_type, _, _ in (toys.TOYS | toys.FAMILY_TOYS).values()}
    tested = any(each.model_type in toy_types for each in members)
    cells = dict.fromkeys(COLUMNS, "random" if tested else "untested")
    if not tested and any(family.model_type == model_type for model_type, *_ in encoder_toys.TOYS.values()):
        cells = dict.fromkeys(COLUMNS, "no") | {"Folder": "random", "GGUF": "random"}
    has_gguf = family.gguf or family.model_type == "roberta"  # whose files are BERT's
    cells |= dict.fromkeys(REAL.get(family.model_type, ()), "**real**") | ({} if has_gguf else {"GGUF": "no"})
    return ", ".join(f"`{name}`" for name in sorted(names)), family.covers, *cells.values()


def table():
    """Rows keep the order that they have on the page, and a new one goes last."""
    rows = [_row(family) for family in models.FAMILIES.values() if _owner(family) is family]
    page = PAGE.read_text()
    rows.sort(key=lambda row: len(page.partition(f"\n| {row[0]} | {row[1]} |")[0]))
    heading = [("Family (`model_type`)", "Covers", *COLUMNS), ("---",) * (2 + len(COLUMNS))]
    return "".join(f"| {' | '.join(row)} |\n" for row in heading + rows)


def write():
    PAGE.write_text(re.sub(r"(?m)^\| Family .*\n(\|.*\n)+", lambda _: table(), PAGE.read_text(), count=1))
