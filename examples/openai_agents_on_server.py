"""An agent of the OpenAI Agents SDK writes a program and runs it on `sandyard serve`, through the SDK's own E2B client.

    pip install 'openai-agents[e2b]'
    sandyard serve   # in another terminal; export the three E2B_* variables that it prints
    python examples/openai_agents_on_server.py

The model is scripted, so it needs no key. Any of the SDK's models can take its place.
"""

import os

from agents import RunConfig, Runner, set_tracing_disabled
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.snapshot import NoopSnapshotSpec
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

TASK = "Add up the numbers in sales.txt with a program."

PATCH = """\
*** Begin Patch
*** Add File: total.py
+print("Total:", sum(map(int, open("sales.txt"))))
*** End Patch
"""

STEPS = [
    [{"type": "custom_tool_call", "name": "apply_patch", "input": PATCH, "call_id": "write"}],
    [function_call("exec_command", {"cmd": "python3 total.py"}, call_id="run")],
    ModelStep.respond(lambda call: [assistant_message(call.input[-1]["output"].splitlines()[-1])]),
]


def main() -> None:
    if not all(map(os.environ.get, ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"])):
        raise SystemExit("Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY, or the SDK will not use your server.")
    set_tracing_disabled(True)  # Traces go to OpenAI by default.

    manifest = Manifest(entries={"sales.txt": File(content=b"120\n75\n305\n")})
    agent = SandboxAgent(name="Analyst", model=ScriptedModel(STEPS), default_manifest=manifest)
    sandbox = SandboxRunConfig(
        client=E2BSandboxClient(),
        options=E2BSandboxClientOptions(sandbox_type="e2b"),
        snapshot=NoopSnapshotSpec(),  # By default, the SDK keeps a copy of the workspace in your home folder.
    )
    result = Runner.run_sync(agent, TASK, run_config=RunConfig(sandbox=sandbox))
    print(f"The agent's answer: {result.final_output}")


if __name__ == "__main__":
    main()
