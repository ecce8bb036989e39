"""The race's bookkeeping, with scripts in place of the peers' programs."""

import json
import sys

import pytest

from benchmarks import models, race

# Its rates depend on its flags. It logs its calls, and prints a remark amid its JSON.
SCRIPT = """#!/bin/sh
case "$*" in
  --help) echo "--n-prompt {help}"; exit;;
  *"{best}"*) rate={rate};;
  *) rate=1;;
esac
echo "{name} $*" >> {log}
printf '[\\nremark\\n  {{\\n"build_commit": "abc", "cpu_info": "BLAS, Zen", "samples_ts": [%s]}}\\n]\\n' $rate
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Races on one row. Gives the row's cells, and the calls of the peers."""
    log = tmp_path / "log"
    for name, text, best, rate in [("main", "", "-fa 0", 20), ("ik", "--run-time-repack", "-rtr 1", 40)]:
        (tmp_path / name).write_text(SCRIPT.format(name=name, help=text, best=best, rate=rate, log=log))
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(models, "folder_of", lambda *_: tmp_path)
    monkeypatch.setattr(models, "prefill_work", lambda _: 1)
    monkeypatch.setattr(models, "gguf_of", lambda *_: tmp_path / "model.gguf")

    def run(ours, *flags):
        def ran(self, key, **arguments):
            rates = {"integers": 200, "floats": 1, "bandwidth": 1} if key == "limits" else {"prefill": ours}
            self._keep(key, {"rates": rates, "version": "1"})

        monkeypatch.setattr(race.Race, "_run", ran)
        words = [tmp_path / "ik", tmp_path / "main", "--store", tmp_path, "--models", "135M", "--works", "prefill"]
        words += ["--engines", "tokenloom", "llama.cpp", "ik_llama.cpp", *flags]
        monkeypatch.setattr(sys, "argv", ["race", *map(str, words)])
        log.write_text("")
        race.main()
        return capsys.readouterr().out.splitlines()[-1], log.read_text().splitlines()

    return run


def test_the_ratio_is_against_the_fastest_peer_at_its_best_settings(run, tmp_path):
    row, calls = run(60)
    assert row == "| 135M Q4_0 | 60.0 | 30% | 40.0 | 20.0 |  | **1.50** |"
    # The second round neither searches nor runs the peer that is far behind.
    assert [call.split()[0] for call in calls] == ["main", "main", "ik", "ik", "ik"]
    assert json.loads((tmp_path / "race.json").read_text())[0]["runs"]["llama.cpp/135M/Q4_0"]["cpu"] == "Zen"


@pytest.mark.parametrize("error", ["failed to load model", "out of memory"])
def test_only_a_peer_that_does_not_load_the_file_is_left_blank(run, tmp_path, error):
    script = tmp_path / "ik"
    script.write_text(script.read_text().replace('echo "ik', f'echo {error} >&2; exit 1; echo "ik'))
    if "load" in error:
        assert run(60)[0] == "| 135M Q4_0 | 60.0 | 30% |  | 20.0 |  | **3.00** |"
    else:
        with pytest.raises(SystemExit, match=error):
            run(60)


def test_resuming_keeps_the_best_rate_and_retiming_replaces_it(run):
    run(60, "--rounds", 1)
    row, (call,) = run(50, "--rounds", 1, "--resume")
    assert row.endswith("**1.50** |")
    assert "-rtr 1" in call
    assert run(50, "--retime", "--engines", "tokenloom") == (
        "| 135M Q4_0 | 50.0 | 25% | 40.0 | 20.0 |  | **1.25** |",
        [],
    )
    assert len(run(50, "--retime", "--rounds", 1)[1]) == 2
