"""Hub ids, against a small stand-in for the hub on loopback."""

import hashlib
import re
import shutil

import gguf
import numpy as np
import peft
import pytest
from support import gguf_families, toy_heads, toys
from support.format_cases import case, source
from support.gguf_files import write_gguf
from support.hub import stand_in


@pytest.fixture
def hub(copy_of, tmp_path):
    with stand_in(copy_of("llama3"), tmp_path) as server:
        yield server


def test_only_the_files_needed_are_fetched_and_only_once(hub, tmp_path):
    assert hub.run("tokenloom.load_tokenizer('owner/toy')").returncode == 0
    small = hub.downloads()
    assert not any(name.endswith(".safetensors") for name in small)

    first = hub.run("print(tokenloom.load('owner/toy').info.family)")
    assert first.stdout == "llama\n"
    assert small | hub.downloads() == {path.name for path in hub.folder.iterdir()}

    root = tmp_path / "home/hub/models--owner--toy"
    assert not (root / ".no_exist").exists()
    for old, new in (("tokenloom", ".no_exist"), (".no_exist", "tokenloom")):  # where earlier releases kept their notes
        again = hub.run("import sys; tokenloom.load('owner/toy'); print('huggingface_hub' in sys.modules)")
        assert (again.stdout, again.stderr, hub.requests) == ("False\n", "", [])
        (root / old).rename(root / new)

    assert hub.run("tokenloom.load('owner/toy', revision='main')").returncode == 0
    assert (bool(hub.requests), hub.downloads()) == (True, set())
    assert hub.run("tokenloom.load('owner/toy', revision='main')", HF_HUB_OFFLINE="1").returncode == 0


WINDOW = "print(tokenloom.load('owner/toy', revision={!r}).info.context_length)".format


def publish(hub, **config):
    """Moves the repository's branches to a new commit."""
    toys.edit_json(hub.folder / "config.json", **config)
    hub.commit = hashlib.sha1(hub.commit.encode()).hexdigest()


def test_an_update_that_fails_leaves_the_old_copy_in_use(hub):
    assert hub.run(WINDOW(None)).stdout == "700\n"
    publish(hub, max_position_embeddings=600)
    hub.withheld = (max(hub.folder.glob("*.safetensors")).name,)
    assert "could not be fetched" in hub.run(WINDOW("main")).stderr
    assert (hub.run(WINDOW(None)).stdout, hub.requests) == ("700\n", [])
    others_see = "import huggingface_hub as h; print(h.try_to_load_from_cache('owner/toy', 'config.json'))"
    assert "c" * 40 in hub.run(others_see).stdout

    hub.withheld = ()
    assert hub.run(f"{WINDOW('main')}; {WINDOW(None)}").stdout == "600\n600\n"
    publish(hub, auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"})
    hub.unwanted["modeling_llama.py"] = b"raise SystemExit"
    assert "its own code" in hub.run(WINDOW("main")).stderr
    assert hub.downloads() == {"config.json"}
    assert (hub.run(WINDOW(None)).stdout, hub.requests) == ("600\n", [])


def test_a_batch_job_refuses_a_class_of_its_own_before_the_weights_are_fetched(hub, tmp_path):
    publish(hub, auto_map={"AutoModelForCausalLM": "modeling_loop.LoopForCausalLM"})
    (tmp_path / "in.txt").write_text("Hi")
    command = ["tokenloom", "batch", "owner/toy", "in.txt", "-o", "out.jsonl"]
    assert "its own code" in hub.run(f"import runpy, sys; sys.argv = {command}; runpy.run_module('tokenloom')").stderr
    assert not any(name.endswith(".safetensors") for name in hub.downloads())


def test_an_update_of_other_files_leaves_the_old_copy_in_use_for_its_own_branch_only(hub):
    assert hub.run(WINDOW(None)).stdout == "700\n"
    publish(hub, max_position_embeddings=600)
    assert hub.run(WINDOW("other")).stdout == "600\n"
    publish(hub, max_position_embeddings=500)
    assert hub.run("tokenloom.load_tokenizer('owner/toy', revision='main')").returncode == 0
    scan = "import huggingface_hub as h; print(h.scan_cache_dir().warnings)"
    assert (hub.run(f"{WINDOW(None)}; {scan}").stdout, hub.requests) == ("700\n[]\n", [])


def test_a_terminal_is_shown_the_progress_of_a_download(hub):
    script = "import sys; sys.stderr.isatty = lambda: True; tokenloom.load('owner/toy')"
    assert re.search(r"safetensors: 100%.*B/s", hub.run(script).stderr)


@pytest.mark.parametrize(
    ("before", "message"),
    [("import sys; sys.modules['transformers'] = None", r"'loom'.*\[torch\]"), ("pass", "'loom'.* its own code")],
)
def test_an_unknown_family_is_refused_before_its_weights_are_fetched(hub, before, message):
    toys.edit_json(hub.folder / "config.json", model_type="loom", auto_map={"AutoConfig": "own.Config"})
    assert re.search(message, hub.run(f"{before}; tokenloom.load('owner/toy')").stderr)
    assert not any(name.endswith(".safetensors") for name in hub.downloads())


@pytest.mark.parametrize("environment", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_a_model_that_cannot_be_had(hub, environment):
    last_line = hub.run("tokenloom.load('owner/other')", **environment).stderr.splitlines()[-1]
    assert "CheckpointError: 'owner/other' is not a file or folder, and could not be fetched" in last_line


def test_a_quantisation_that_is_not_read_is_refused_before_its_weights_are_fetched(hub):
    toys.edit_json(hub.folder / "config.json", quantization_config={"quant_method": "gptq", "format": "marlin"})
    assert "'marlin'" in hub.run("tokenloom.load('owner/toy')").stderr
    assert not any(name.endswith(".safetensors") for name in hub.downloads())


@pytest.mark.parametrize(("name", "bits"), [("autogptq-3", 3), ("pytorch-sharded", 32), ("meta-sharded", 16)])
def test_other_formats(hub, tmp_path, name, bits):
    hub.folder, hub.unwanted = case(name).copy(tmp_path).folder, {"training_args.bin": b"x", "README.md": b"x"}
    for path in hub.folder.parent.glob("tokenizer.model"):
        shutil.copy(path, hub.folder)
    assert hub.run("print(tokenloom.load('owner/toy').info.bits)").stdout == f"{bits}\n"
    assert hub.downloads() == {path.name for path in hub.folder.iterdir()}


def test_choosing_a_gguf_file(hub, tmp_path):
    hub.folder, hub.unwanted = (
        tmp_path / "gguf",
        dict.fromkeys(("mmproj-F16.gguf", "toy-imatrix.gguf", "mtp-toy-Q8_0.gguf"), b"x"),
    )
    write_gguf(source("wide"), hub.folder / "toy.Q4_K_M.gguf", ["Q4_K"])
    parts = write_gguf(source("wide"), hub.folder / "Q8_0/toy-Q8_0.gguf", ["Q8_0"], tensors_per_part=12)
    bits = "print(tokenloom.load('owner/toy{}').info.bits)".format

    first = hub.run(bits(":Q8_0"))
    assert (first.stdout, first.stderr, hub.downloads()) == ("8\n", "", {part.name for part in parts})
    for downloads in ({"toy.Q4_K_M.gguf"}, set()):
        usual = hub.run("import warnings; warnings.simplefilter('always'); " + bits(""))
        assert (usual.stdout, usual.stderr.count("Taking toy.Q4_K_M.gguf"), hub.downloads()) == ("4\n", 1, downloads)
    for choice, problem in ((":toy", "has several GGUF files"), (":F16", "has no GGUF file for 'F16'")):
        last_line = hub.run(bits(choice)).stderr.splitlines()[-1]  # whichever of them is cached
        assert f"owner/toy {problem}" in last_line
        assert last_line.endswith("The choices are Q8_0/toy-Q8_0-00001-of-00002.gguf, toy.Q4_K_M.gguf")
        assert not hub.downloads()
    assert (hub.run(f"{bits(':q8_0')}; {bits(':toy.Q4_K_M.gguf')}").stdout, hub.requests) == ("8\n4\n", [])


def setting(key, value):
    return lambda writer: writer.kv_data[0].update({key: gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))})


def test_a_gguf_file_is_refused_from_its_header(hub, tmp_path, request):
    def large_with_an_odd_last_part(writer):
        writer.add_description("x" * 300_000)  # more than the first request takes
        writer.add_tensor("blk.1.large.weight", np.ones((2048, 1024), np.float32))
        writer.add_tensor("blk.1.odd.weight", np.ones((1, 292), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_K)

    edits = {
        "general.architecture is 'loom'": setting("general.architecture", "loom"),
        "llama.num_loops is 2": setting("llama.num_loops", 2),
        "tokenizer.ggml.pre is 'novel'": setting("tokenizer.ggml.pre", "novel"),
        "has the type Q8_K": large_with_an_odd_last_part,
    }
    hub.folder, hub.unwanted = tmp_path / "gguf", {}
    for index, edit in enumerate(edits.values()):
        write_gguf(source("nine-heads"), hub.folder / f"toy{index}.gguf", edit=edit, tensors_per_part=12)
    script = """import huggingface_hub
for index in range(4):
    try:
        tokenloom.load(f"owner/toy:toy{index}")
    except tokenloom.CheckpointError as error:
        print(error)
print(huggingface_hub.scan_cache_dir().warnings)"""
    hub.has_store = True
    result = hub.run(script, HF_TOKEN="hf_toy")
    *refusals, warnings = result.stdout.splitlines()
    assert all(words in line for words, line in zip(edits, refusals, strict=True)), refusals
    downloads = [each for each in hub.requests if each.startswith("GET") and each.endswith(".gguf")]
    assert (downloads, hub.bytes_in_ranges < 2**22, warnings, result.stderr) == ([], True, "[]", "")

    if request.config.getoption("full"):
        assert not hub.run("tokenloom.load_tokenizer('owner/toy:toy0')").returncode
        hub.has_ranges = hub.has_store = False
        assert "num_loops is 2" in hub.run("tokenloom.load('owner/toy:toy1')").stderr
        assert "toy1-00001-of-00002.gguf" in hub.downloads()


def test_a_header_is_judged_with_the_tensors_that_rope_needs(hub, tmp_path, toy, request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    hub.folder, hub.unwanted = tmp_path / "gguf", {}
    hub.folder.mkdir()
    gguf_families.write(shutil.copytree(toy("gemma4"), tmp_path / "toy"), hub.folder / "toy.gguf")
    result = hub.run("print(tokenloom.load('owner/toy').info.family)")
    assert (result.stderr, result.stdout) == ("", "gemma4_text\n")
    assert sum(each.startswith("RANGE") for each in hub.requests) == 2


def test_a_drafting_head_beside_a_gguf_file_is_fetched_if_it_can_be(hub, tmp_path, request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    pair, hub.folder = toy_heads.Mtp("qwen3.5", tmp_path / "toy"), tmp_path / "gguf"
    hub.folder.mkdir()
    gguf_families.write(pair.folder, hub.folder / "toy-Q8_0.gguf", "Q8_0")
    pair.write_head_file(hub.folder / "mtp-toy-Q8_0.gguf", "Q8_0")
    hub.unwanted, hub.withheld = {"mtp-toy-F16.gguf": b"x"}, ("mtp-toy-Q8_0.gguf",)
    size = "print(tokenloom.load('owner/toy:Q8_0', {}).info.weight_bytes)".format

    plain = hub.run(size("speculate=False")).stdout
    assert not any("mtp" in each for each in hub.requests)
    for cached in ("", f"revision={hub.commit!r}"):
        assert (hub.run(size(cached)).stdout, hub.requests) == (plain, [])
    shutil.rmtree(tmp_path / "home")
    failed = hub.run(size(""))
    assert (failed.stdout, "mtp-toy-Q8_0.gguf could not be fetched" in failed.stderr) == (plain, True)
    assert (hub.run(size("")).stdout, hub.requests) == (plain, [])

    hub.withheld = ()
    whole = hub.run(size("revision='main'")).stdout
    assert (int(whole) > int(plain), hub.downloads()) == (True, {"mtp-toy-Q8_0.gguf"})
    assert (hub.run(size("")).stdout, hub.requests) == (whole, [])


def test_an_adapter_comes_with_its_own_template(hub, toy, tmp_path):
    hub.folder, hub.unwanted = tmp_path / "adapter", {"optimizer.pt": b"x", "adapter_model.bin": b"x"}
    peft.get_peft_model(toys.oracle(toy("llama")), peft.LoraConfig()).save_pretrained(hub.folder)
    (hub.folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    script = f"m = tokenloom.load('{toy('llama')}', adapter='owner/toy')"
    script += "; print(m.decode(m.encode([{'role': 'user', 'content': 'Hi'}])))"
    assert hub.run(script).stdout == "Q: Hi\n"
    assert hub.downloads() == {"adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"}
    assert (hub.run(script).stdout, hub.requests) == ("Q: Hi\n", [])


def test_a_lone_gguf_file_needs_no_choice(hub, tmp_path):
    hub.folder, hub.unwanted = case("gguf-k").folder, {}
    script = "print(tokenloom.load_tokenizer('owner/toy').encode('Hi') == tokenloom.load('owner/toy').encode('Hi'))"
    assert hub.run(script).stdout == "True\n"
    assert (hub.run(script).stdout, hub.requests) == ("True\n", [])


def test_a_cached_gguf_file_does_not_stand_in_for_the_repositorys_own_weights(hub):
    write_gguf(source("wide"), hub.folder / "toy-Q8_0.gguf", ["Q8_0"])
    script = "print([tokenloom.load(name).info.bits for name in ('owner/toy:Q8_0', 'owner/toy')])"
    assert hub.run(script).stdout == "[8, 16]\n"


def test_another_programs_copy_serves_offline_and_is_completed_online(hub):
    fetch = "import huggingface_hub as h; h.snapshot_download('owner/toy', ignore_patterns=['*.bin', 'generation*'])"
    assert hub.run(f"{fetch}; print(h.scan_cache_dir().warnings)").stdout == "[]\n"
    assert (hub.run("tokenloom.load('owner/toy')", HF_HUB_OFFLINE="1").returncode, hub.requests) == (0, [])
    scan = "import huggingface_hub as h; tokenloom.load('owner/toy'); print(h.scan_cache_dir().warnings)"
    assert (hub.run(scan).stdout, hub.downloads()) == ("[]\n", {"generation_config.json"})
