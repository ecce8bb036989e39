"""The retrieval application of embeddings.md, with real models."""

import shlex

from support import manual
from support.server import serving


def test_langchain_embeds_retrieves_reranks_and_answers(smol_folder, capsys):
    command, example = manual.run_by(__file__, "embeddings.md")
    variables = {}
    with serving(*shlex.split(command.replace("\\\n", " "))[2:]) as url:
        exec(example.replace("http://127.0.0.1:8000", url), variables)
    assert "Bread needs flour." not in variables["found"]
    assert variables["best"] == "The mill closed in 1962."
    assert "1962" in capsys.readouterr().out
