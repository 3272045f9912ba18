"""The finance assistant, run from a copy of its folder as its README says."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from stand_ins.model import KEY, ScriptedServer, call

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/finance_assistant"
PAUSED = 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SANDYARD_PROVIDER", "local")
    return shutil.copytree(EXAMPLE, tmp_path / "copy", ignore=shutil.ignore_patterns("state", "reports"))


def run(folder, *arguments, typed=(), exit_code=0):
    command = [sys.executable, folder / "assistant.py", *arguments]
    result = subprocess.run(command, input="\n".join(typed), capture_output=True, text=True, cwd=folder.parent)
    assert result.returncode == exit_code, result.stderr
    return result.stdout


def accounts(folder):
    with closing(sqlite3.connect(folder / "state/accounts.sqlite")) as database:
        return {name: json.loads(text) for name, text in database.execute("SELECT name, json FROM accounts")}


@pytest.mark.local
@pytest.mark.usefixtures("data_packages")
def test_the_scripted_assistant_reports_remembers_and_sells_only_when_approved(folder):
    typed = [
        "Analyse the economy",
        "Report on the industries",
        "Remember that I prefer low risk",
        "Protect SOLAR with a stop-loss at 45 and a take-profit at 60",
        "Go to the next day",
    ]
    run(folder, "chat", "--conversation", "first", typed=typed, exit_code=PAUSED)

    for subject, finding, charts in [
        ("economy", "Inflation peaked at 6.4% in 2024Q1", ["economy.png"]),
        ("industries", "Solar grew fastest from 2021 to 2025, by 26.6% a year", ["revenue.png", "margins.png"]),
    ]:
        report = (folder / "reports" / subject / "report.md").read_text()
        assert "made up" in report
        assert finding in report
        for chart in charts:
            assert f"]({chart})" in report
            assert (folder / "reports" / subject / chart).read_bytes().startswith(b"\x89PNG")

    before = accounts(folder)
    assert (before["portfolio"]["cash"], before["portfolio"]["holdings"]["SOLAR"]) == (5000, 100)
    run(folder, "agent", "--conversation", "first", "--reject")
    assert accounts(folder) == before

    typed = ["What do you remember?", "/portfolio:review"]
    assert "I prefer low risk" in run(folder, "chat", "--conversation", "second", typed=typed, exit_code=PAUSED)
    assert accounts(folder) == before
    run(folder, "agent", "--conversation", "second", "--approve")
    after = accounts(folder)["portfolio"]
    assert (after["cash"], after["holdings"]["SOLAR"]) == (5000 + 100 * 44, 0)


@pytest.mark.local
@pytest.mark.usefixtures("data_packages")
def test_a_model_chosen_by_the_flag_can_trade_only_through_approvals(folder, monkeypatch):
    trades = [
        call("mcp__gold__buy", grams=10, price=80),
        call("mcp__gold__sell", grams=10, price=80),
        call("mcp__portfolio__buy", fund="SOLAR", units=1, price=50),
        call("mcp__portfolio__sell", fund="SHIPPING", units=1, price=20),
    ]
    probe = f"""
        for path in {folder}/state/accounts.sqlite /reports/../state {folder}/servers/gold.py /data /skills /reports; do
            test -w $path && echo writable $path
        done; true
    """
    with ScriptedServer() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.settings["base_url"])
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        model.script(call("read_mcp_resource", server="gold", uri="gold://account"), call("execute", command=probe))
        model.script(trades)
        output = run(folder, "agent", "--model", "openai:gpt-4.1", "--json", "Trade", exit_code=PAUSED)
        model.shutdown()

    assert [line for line in model.results()[1].splitlines() if "writable" in line] == ["writable /reports"]
    waiting = [event["name"] for event in map(json.loads, output.splitlines()) if event["type"] == "approval"]
    assert waiting == [trade["name"] for trade in trades]
    assert accounts(folder) == {"gold": {"cash": 10000, "holdings": {"grams of gold": 0}}}


def call_tools(folder, server, *calls):
    async def results():
        async with Client(StdioServerParameters(command=sys.executable, args=[f"{folder}/servers/{server}.py"])) as mcp:
            return [await mcp.call_tool(name, arguments) for name, arguments in calls]

    return asyncio.run(results())


def test_the_gold_account_refuses_a_wrong_price_an_overdraft_and_a_negative_amount(folder):
    trades = [("buy", 10, 80), ("sell", 4, 80), ("buy", 1, 79), ("buy", 1000, 80), ("sell", 7, 80), ("buy", -1, 80)]
    results = call_tools(folder, "gold", *[(side, {"grams": grams, "price": price}) for side, grams, price in trades])

    assert [result.is_error for result in results] == [False, False, True, True, True, True]
    assert accounts(folder)["gold"] == {"cash": 10000 - 6 * 80, "holdings": {"grams of gold": 6}}


def test_a_take_profit_is_proposed_once_the_price_reaches_it(folder):
    rule = ("set_rule", {"fund": "SHIPPING", "stop_loss": 15, "take_profit": 25})
    _, _, early, _, due = call_tools(folder, "portfolio", rule, *[("next_day", {}), ("check_rules", {})] * 2)

    assert early.structured_content == {"triggered": []}
    sale = {"fund": "SHIPPING", "units": 200, "price": 25}
    assert due.structured_content == {"triggered": [{"rule": "take-profit", "sale": sale}]}
    assert accounts(folder)["portfolio"]["holdings"]["SHIPPING"] == 200
