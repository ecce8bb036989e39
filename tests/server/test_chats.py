"""The manual's first chats, against a real model."""

import json
import subprocess

import openai
from support import manual
from support.server import serving


def test_the_real_model_with_max_completion_tokens_and_the_manuals_example(smol_folder, capsys):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    _, curl, example = manual.run_by(__file__, "server.md")
    with serving(smol_folder) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="any", messages=question, max_completion_tokens=3, temperature=0)
        exec(example.replace("http://127.0.0.1:8000", url), {})
        fetched = subprocess.check_output(curl.replace("http://127.0.0.1:8000", url), shell=True)
    assert json.loads(fetched)["choices"][0]["message"]["content"]
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("The capital of", "length")
    assert "Paris" in capsys.readouterr().out
