"""A coordinator hands work to a researcher, an analyst and a writer, who share a sandbox and leave a report.

SANDYARD_AGENT__MODEL=PROVIDER:NAME python examples/research_team.py
"""

from pathlib import Path

from sandyard import Config, Mount
from sandyard.agent import create_sandbox_agent

TEAM = [
    {
        "name": "researcher",
        "description": "Finds out what the files in /inputs hold.",
        "prompt": "You are the researcher. Read /inputs, and put the facts that matter in /workspace/notes.md.",
    },
    {
        "name": "analyst",
        "description": "Computes figures by writing and running programs.",
        "prompt": "You are the analyst. Compute every figure with a program, and put them in /workspace/figures.md.",
    },
    {
        "name": "writer",
        "description": "Turns notes and figures into a report.",
        "prompt": "You are the writer. Make /data/report.md from the notes and figures in /workspace. Invent nothing.",
    },
]

config = Config.load().merge(
    mounts={"/inputs": Mount(Path(__file__).parent / "inputs", read_only=True), "/data": "build/research_team"},
    agent={"system_prompt": "You coordinate: plan, and delegate.", "subagents": TEAM, "general_purpose": False},
)
with create_sandbox_agent(config=config) as agent:
    agent.invoke({"messages": "Which region should get our next shop? I need a one-page report."})
print(Path("build/research_team/report.md").read_text())
