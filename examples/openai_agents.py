"""An agent of the OpenAI Agents SDK works in a Hutch sandbox, through that SDK's E2B back end.

    pip install openai-agents e2b-code-interpreter
    eval "$(hutch e2b env)"
    python examples/openai_agents.py

The model is scripted, so this needs no key. For a real one, give `model` its name.
"""

import asyncio

from agents import RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.items import ToolCallOutputItem
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

ADD_UP = "awk '{ sum += $1 } END { print \"total:\", sum }' numbers.txt"


async def main() -> None:
    model = ScriptedModel([[function_call("exec_command", {"cmd": ADD_UP}, call_id="1")], [assistant_message("Done.")]])
    agent = SandboxAgent(
        name="Accountant",
        model=model,
        default_manifest=Manifest(entries={"numbers.txt": File(content=b"20\n22\n")}),
        capabilities=[Shell()],
    )
    sandbox = SandboxRunConfig(client=E2BSandboxClient(), options=E2BSandboxClientOptions(sandbox_type="e2b"))
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(agent, "Add up numbers.txt.", run_config=config)
    print(
        *(item.output for item in result.new_items if isinstance(item, ToolCallOutputItem)),
        result.final_output,
        sep="\n",
    )


asyncio.run(main())
