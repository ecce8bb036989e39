"""A family is one file, which is found without being listed anywhere."""

import sys

import numpy as np
import pytest
from support import family_table, gguf_families, toys

import tokenloom
from tokenloom import models

IDS = toys.random_ids(12)
SEED_OSS = """
from tokenloom.models.llama_like import LlamaLike


class SeedOss(LlamaLike, model_type="seed_oss", gguf="seed_oss"):
    covers = "biases on queries, keys and values"
    defaults = {"head_dim": 128, "attention_bias": True}

    @classmethod
    def gguf_config(cls, metadata):
        biased = {"attention_bias": "attn_q", "attention_out_bias": "attn_output"}
        return super().gguf_config(metadata) | {k: f"blk.0.{v}.bias" in metadata.tensors for k, v in biased.items()}

    def has_bias(self, letter):
        return self.config.flag("attention_out_bias" if letter == "o" else "attention_bias", default=False)
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    """Adds a family in a file whose name is no clue, and returns the folder of its toy."""
    (tmp_path / "newcomer.py").write_text(SEED_OSS)
    monkeypatch.setattr(models.families, "__path__", [*models.families.__path__, str(tmp_path)])
    monkeypatch.setitem(toys.FAMILY_TOYS, "seed", ("seed_oss", toys.TOYS["llama"][1] | {"head_dim": 16}, "float32"))
    toys.write_toy("seed", tmp_path / "toy")
    yield tmp_path / "toy"
    sys.modules.pop("tokenloom.models.families.newcomer", None)


def test_one_file_and_its_toy_add_a_family(added, tmp_path):
    expected = toys.oracle_logits(added, IDS)
    gguf_families.write(added, tmp_path / "toy.gguf")
    for source in (added, tmp_path / "toy.gguf"):
        with tokenloom.load(source, backend="native", precision="exact", threads=1) as model:
            assert model.info.family == "seed_oss"
            np.testing.assert_allclose(model.logits(IDS), expected, atol=1e-3)
    assert family_table.table().endswith(f"| `seed_oss` | biases on queries, keys and values |{' random |' * 5}\n")


def test_every_family_is_in_the_first_module_that_is_tried(monkeypatch):
    lookups = [(index, name) for index in (models.FAMILIES, models.GGUF_FAMILIES) for name in index]
    tried, import_module = [], models.import_module
    monkeypatch.setattr(models, "import_module", lambda name: tried.append(name) or import_module(name))
    for index, name in lookups:
        tried.clear()
        assert [index[name].__module__] == tried
