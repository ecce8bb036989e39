"""Real programs finish a task of several turns, set up as clients.md says. The model's replies are scripted.

Each runs with an empty environment and home folder, in a network namespace that has only loopback.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import isolated, manual, scripted_server
from support.scripts import FLAGS, call, prompts_of

CODEX, CLAUDE_CODE, AGENTS, PYDANTIC_AI, LANGCHAIN, VERCEL = manual.run_by(__file__, "clients.md")
MODULES = manual.ROOT / "build/agents/node_modules"
ANSWER = "The cloth is 42 threads wide."
# The second call needs the first one's result, and the answer needs the second's.
TASK = [
    ("", "<think>I need the loom.</think>Let me look." + call("look_up", name="loom")),
    ("entry-for-loom", call("look_up", name="warp") + "\n" + call("look_up", name="weft")),
    ("entry-for-weft", f"<think>That is all.</think>{ANSWER}"),
]
TOOL = '''
def look_up(name: str) -> str:
    """Looks up a word."""
    return f"entry-for-{name}"

QUESTION = "How wide is the cloth?"
'''
PROGRAMS = {
    "agents": AGENTS
    + """
from agents import Runner, function_tool
agent.tools = [function_tool(look_up)]
print(Runner.run_sync(agent, QUESTION).final_output)
""",
    "agents, streamed and stored": AGENTS
    + """
import asyncio
from agents import Runner, WebSearchTool, function_tool
agent.tools = [function_tool(look_up), WebSearchTool()]

async def main():
    run = Runner.run_streamed(agent, QUESTION, auto_previous_response_id=True)
    async for _ in run.stream_events():
        pass
    print(run.final_output)

asyncio.run(main())
""",
    "pydantic-ai": PYDANTIC_AI + "agent.tool_plain(look_up)\nprint(agent.run_sync(QUESTION).output)",
    "langchain": LANGCHAIN
    + """
from langchain.agents import create_agent
print(create_agent(model, [look_up]).invoke({"messages": [("user", QUESTION)]})["messages"][-1].content)
""",
    "anthropic": """
import anthropic
client = anthropic.Anthropic(base_url="http://127.0.0.1:8000", api_key="unused")
messages = [{"role": "user", "content": QUESTION}]
tools = [anthropic.beta_tool(look_up)]
runner = client.beta.messages.tool_runner(model="any", max_tokens=999, messages=messages, tools=tools, stream=True)
print(runner.until_done().content[-1].text)
""",
    "ollama": """
import ollama
messages = [{"role": "user", "content": QUESTION}]
while (message := ollama.Client("127.0.0.1:8000").chat("any", messages, tools=[look_up]).message).tool_calls:
    messages.append(message)
    for each in message.tool_calls:
        messages.append({"role": "tool", "tool_name": "look_up", "content": look_up(**each.function.arguments)})
print(message.content)
""",
}
VERCEL_TASK = """
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
const look_up = tool({ inputSchema: z.object({ name: z.string() }), execute: ({ name }) => `entry-for-${name}` });
const task = { model, tools: { look_up }, stopWhen: stepCountIs(5), prompt: "How wide is the cloth?" };
console.log((await generateText(task)).text, await streamText(task).text);
"""


@pytest.fixture
def complete(actor_folder, tmp_path):
    """Runs a client in the folder `work`, and returns what it printed and the model's prompts."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("no network namespaces")
    for name in ("home", "work"):
        (tmp_path / name).mkdir()

    def run(client, task, **variables):
        (script := tmp_path / "script.json").write_text(json.dumps(task))
        server = [sys.executable, scripted_server.__file__, "serve", actor_folder, "--threads", 1, *FLAGS]
        node = Path(shutil.which("node") or "/usr/bin/node").parent
        environment = {"HOME": str(tmp_path / "home"), "PATH": f"{node}:/usr/bin:/bin", "DO_NOT_TRACK": "1"} | variables
        job = json.dumps([[*map(str, server)], [*map(str, client)], environment])
        result = subprocess.run(
            ["unshare", "-rn", sys.executable, "-P", isolated.__file__, job],
            env=os.environ | {"SCRIPT": str(script)},
            cwd=tmp_path / "work",
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Ignoring the unknown field" not in result.stderr
        return result.stdout.strip(), prompts_of(script)

    return run


@pytest.fixture
def modules(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    return MODULES


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_python_client(complete, name):
    printed, prompts = complete([sys.executable, "-c", TOOL + PROGRAMS[name]], TASK)
    assert (printed, len(prompts)) == (ANSWER, 3)
    assert "Looks up a word." in prompts[0]
    assert prompts[2].count("How wide") == prompts[2].count("Let me look.") == prompts[2].count("entry-for-warp") == 1
    assert "<think>I need the loom.</think>" in prompts[2] or name == "langchain"  # it drops thinking


def test_the_vercel_sdk(modules, complete, tmp_path):
    (tmp_path / "work/node_modules").symlink_to(modules)
    (tmp_path / "work/task.mjs").write_text(VERCEL + VERCEL_TASK)
    printed, prompts = complete(["node", "task.mjs"], TASK)
    assert (printed, len(prompts)) == (f"{ANSWER} {ANSWER}", 6)
    assert all("Let me look." in prompt and "entry-for-warp" in prompt for prompt in prompts[2::3])


@pytest.mark.parametrize("model", ["any", "gpt-5.5"])
def test_codex(modules, complete, tmp_path, model):
    """Under a name that it knows, Codex offers its free-form tool for patches."""
    (tmp_path / "work/loom.txt").write_text("entry-for-loom\n")
    (tmp_path / "home/.codex").mkdir()
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeedback.enabled = false\n"
    (tmp_path / "home/.codex/config.toml").write_text(quiet + CODEX.replace('"any"', f'"{model}"'))
    patch = "*** Begin Patch\n*** Add File: width.txt\n+42\n*** End Patch\n"
    write = call("exec_command", cmd="echo 42 > width.txt") if model == "any" else call("apply_patch", input=patch)
    task = [
        ("", "<think>I need the loom.</think>" + call("exec_command", cmd="cat loom.txt")),
        ("entry-for-loom", write),
        ("width.txt", ANSWER),
    ]
    flags = "--skip-git-repo-check", "--sandbox", "danger-full-access"
    printed, prompts = complete([modules / ".bin/codex", "exec", *flags, "How wide is the cloth?"], task)
    assert (printed, len(prompts), (tmp_path / "work/width.txt").read_text()) == (ANSWER, 3, "42\n")
    assert "<think>I need the loom.</think>" in prompts[2]


def test_claude_code(modules, complete, tmp_path):
    (loom := tmp_path / "work/loom.txt").write_text("entry-for-loom\n")
    task = [
        ("", "<think>I need the loom.</think>" + call("Read", file_path=str(loom))),
        ("entry-for-loom", call("Write", file_path=str(width := loom.with_name("width.txt")), content="42\n")),
        ("width.txt", ANSWER),
    ]
    program = modules / "@anthropic-ai/claude-code/cli-wrapper.cjs"
    command = f"{CLAUDE_CODE}node {program} --print 'How wide is the cloth?' --allowedTools Read,Write"
    printed, prompts = complete(["sh", "-c", command], task, DISABLE_TELEMETRY="1")
    assert (printed, width.read_text()) == (ANSWER, "42\n")
    assert prompts[-1].startswith(prompts[-2][:-1000])  # so that its prefix is cached
