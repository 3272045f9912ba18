"""The agent examples, run unchanged. The model's words are scripted; all that they cause is real."""

import runpy
from pathlib import Path

import pytest
from agent_runs import delegate
from stand_ins.model import call, last_result

pytestmark = pytest.mark.local

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TOTALS = """awk -F, 'NR > 1 { sum[$2] += $3 * $4 } END { for (r in sum) print r, sum[r] }' /inputs/sales.csv | sort"""
TESTS = """\
import unittest, roman
class Test(unittest.TestCase):
    def test_four(self):
        self.assertEqual(roman.to_roman(4), "IV")
"""


@pytest.fixture
def run_example(scripted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for key, value in scripted.settings.items():
        monkeypatch.setenv(f"SANDYARD_AGENT__{key.upper()}", value)

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_write_and_test_sees_a_failure_and_mends_it(scripted, run_example):
    run_tests = call("execute", command="cd /data && python -B -m unittest")
    scripted.script(
        call("write_file", file_path="/data/roman.py", content="def to_roman(n):\n    return 'I' * n\n"),
        call("write_file", file_path="/data/test_roman.py", content=TESTS),
        run_tests,
        call("edit_file", file_path="/data/roman.py", old_string="'I' * n", new_string="'IV' if n == 4 else 'I' * n"),
        run_tests,
        last_result,
    )
    assert "\nOK" in run_example("write_and_test.py")
    assert "FAILED" in scripted.results()[2]
    assert "IV" in Path("build/write_and_test/roman.py").read_text()


def test_analyse_csv_leaves_true_totals(scripted, run_example):
    scripted.script(call("execute", command=f"{TOTALS} > /data/summary.md"), "Done.")
    assert run_example("analyse_csv.py").split() == ["north", "3135", "south", "3080", "west", "2300"]


def test_research_team_shares_a_sandbox_and_leaves_a_report(scripted, run_example):
    scripted.script([delegate("researcher"), delegate("analyst")], delegate("writer"), "Done.", when="You coordinate")
    for role, command in {
        "researcher": "head -1 /inputs/sales.csv > notes.md",
        "analyst": f"{TOTALS} > figures.md",
        "writer": "cat notes.md figures.md > /data/report.md",
    }.items():
        scripted.script(call("execute", command=command), "Done.", when=f"You are the {role}")
    assert run_example("research_team.py").splitlines()[:2] == ["month,region,units,price", "north 3135"]
