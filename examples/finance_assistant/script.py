"""Decides what the scripted model does. Each function yields tool calls, gets their results, and returns an answer."""

import json
import re
from collections.abc import Callable, Generator
from typing import Any

Steps = Generator[tuple[str, dict[str, Any]], str, str]

MEMORY = "/memories/preferences.md"
HELP = """I am a scripted model, and I understand only messages like these:

- Analyse the economy
- Report on the industries
- Show my accounts
- Buy 10 grams of gold
- Protect SOLAR with a stop-loss at 45 and a take-profit at 60
- Go to the next day
- Remember that I prefer low risk
- What do you remember?
"""


def respond(message: str) -> Steps:
    scripts: list[tuple[str, Callable[..., Steps]]] = [
        (r"remember that (.+)", remember),
        (r"what do you remember", recall),
        (r"analy[sz]e the economy", lambda: analyse("macro-analysis", "economy", "The economy")),
        (r"report on the industries", lambda: analyse("industry-report", "industries", "Four industries")),
        (r'write the report "(.+)" in (\S+)', write_report),
        (r"show my accounts", show_accounts),
        (r"(buy|sell) (\d+) grams? of gold", trade_gold),
        (r"protect (\w+) with a stop-loss at (\d+) and a take-profit at (\d+)", protect),
        (r"go to the next day", next_day),
        (r"review my portfolio", review),
    ]
    for pattern, steps in scripts:
        if match := re.match(pattern, message, re.IGNORECASE):
            return (yield from steps(*match.groups()))
    return HELP


def remember(fact: str) -> Steps:
    known = yield from read(MEMORY)
    return (yield "write_file", {"file_path": MEMORY, "content": f"{known}- {fact}\n"})


def recall() -> Steps:
    known = yield from read(MEMORY)
    return f"You told me:\n\n{known}" if known else "Nothing yet."


def analyse(skill: str, subject: str, title: str) -> Steps:
    yield from read(f"/skills/{skill}/SKILL.md")
    output = yield "execute", {"command": f"python /skills/{skill}/analyse.py /reports/{subject}"}
    if "Saved" not in output:
        return f"The analysis failed:\n\n{output}"
    task = f'Write the report "{title}" in /reports/{subject}'
    return (yield "task", {"subagent_type": "writer", "description": task})


def write_report(title: str, folder: str) -> Steps:
    """Play the writer sub-agent, whose message is the task that `analyse` gives it."""
    findings = yield from read(f"{folder}/findings.md")
    report = f"# {title}\n\n**All of this data is made up.**\n\n{findings}"
    yield "write_file", {"file_path": f"{folder}/report.md", "content": report}
    return f"The report is in {folder}/report.md."


def show_accounts() -> Steps:
    gold = yield "read_mcp_resource", {"server": "gold", "uri": "gold://account"}
    portfolio = yield "read_mcp_resource", {"server": "portfolio", "uri": "portfolio://holdings"}
    return f"Gold:\n```json\n{gold}\n```\nPortfolio:\n```json\n{portfolio}\n```"


def trade_gold(side: str, grams: str) -> Steps:
    account = yield "read_mcp_resource", {"server": "gold", "uri": "gold://account"}
    return (yield f"mcp__gold__{side.lower()}", {"grams": int(grams), "price": json.loads(account)["price"]})


def protect(fund: str, stop_loss: str, take_profit: str) -> Steps:
    rule = {"fund": fund.upper(), "stop_loss": int(stop_loss), "take_profit": int(take_profit)}
    return (yield "mcp__portfolio__set_rule", rule)


def next_day() -> Steps:
    prices = yield "mcp__portfolio__next_day", {}
    return f"{prices}\n\n{(yield from review())}"


def review() -> Steps:
    triggered = json.loads((yield "mcp__portfolio__check_rules", {}))["triggered"]
    outcomes = []
    for each in triggered:
        result = yield "mcp__portfolio__sell", each["sale"]
        outcomes.append(f"The {each['rule']} of {each['sale']['fund']} was triggered. {result}")
    return "\n\n".join(outcomes) or "No rule is triggered."


def read(path: str) -> Steps:
    """Return a file's text without the header that `read_file` adds, or "" if there is no such file."""
    result = yield "read_file", {"file_path": path}
    return "" if result.startswith("Error") else result.partition("\n")[2].rstrip("\n") + "\n"
