"""An agent analyses a CSV file that it can read but not change, and leaves a summary on the host.

SANDYARD_AGENT__MODEL=PROVIDER:NAME python examples/analyse_csv.py
"""

from pathlib import Path

from sandyard import Config, Mount
from sandyard.agent import create_sandbox_agent

TASK = "Work out each region's total revenue in /inputs/sales.csv with a program, and write it to /data/summary.md."

inputs = Mount(Path(__file__).parent / "inputs", read_only=True)
config = Config.load().merge(mounts={"/inputs": inputs, "/data": "build/analyse_csv"})
with create_sandbox_agent(config=config) as agent:
    agent.invoke({"messages": TASK})
print(Path("build/analyse_csv/summary.md").read_text())
