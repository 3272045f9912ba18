"""Tests graded tasks: their builds, their cases, and tests that call a candidate in another sandbox."""

from typing import Any

from sandyard import Config, Outcome, Snapshot, run_batch
from sandyard.sandboxes.state import paths
from sandyard.testing._fixtures import Cases, NewSandboxes

_ADD = {"entry_point": "add", "tests": "def check(f):\n    assert f(1, 2) == 3 and add((1,), (b'',)) == (1, b'')"}


def _outcomes(config: Config, **tasks: dict[str, Any]) -> dict[object, Outcome]:
    return {each.id: each for each in run_batch([{"id": id, **task} for id, task in tasks.items()], config, jobs=2)}


class GradingCases(Cases):
    def test_graded_cases_each_start_from_what_the_build_left(
        self, lasting: Config, new_sandboxes: NewSandboxes
    ) -> None:
        task = {
            "build": "echo built >> log",
            "command": "cat log - /tmp/left; echo case >> log; echo left > /tmp/left",
            "cases": [{"stdin": text, "expected": f"built\n{wanted}"} for text, wanted in ("aa", "bb", "cX", "dd")],
        }
        [outcome] = _outcomes(lasting, task=task).values()
        assert [case.verdict for case in outcome.cases] == ["passed", "passed", "wrong_answer"], outcome
        assert outcome.failure
        assert (outcome.failure.case, outcome.failure.expected, outcome.failure.actual) == (2, "X", "c")
        assert (new_sandboxes(), Snapshot.list(), [*paths.state_folder().glob("snapshots/*")]) == (set(), [], [])

    def test_graded_tests_call_the_candidate_in_another_sandbox(self, sandbox_config: Config) -> None:
        outcomes = _outcomes(
            sandbox_config,
            right={"python": "def add(a, b):\n    print('adding')\n    return a + b", **_ADD},
            wrong={"python": "def add(a, b): return 4", **_ADD},
            exits={"python": "import os\ndef add(a, b): os._exit(0)", **_ADD},
        )
        verdicts = {id: outcome.verdict or outcome.error for id, outcome in outcomes.items()}
        assert verdicts == {"right": "passed", "wrong": "wrong_answer", "exits": "runtime_error"}
        assert outcomes["right"].result
        assert outcomes["right"].result.stdout == "adding\nadding\n"

    def test_graded_programs_are_stopped_whether_they_spin_or_sleep(self, sandbox_config: Config) -> None:
        cases = [{"expected": ""}]
        outcomes = _outcomes(
            sandbox_config,
            spins={"command": "while :; do :; done", "cases": cases, "limits": {"cpu_time": 0.3}},
            sleeps={"command": "sleep 100", "cases": cases, "limits": {"cpu_time": 0.3}, "timeout": 0.5},
        )
        endings = {id: (each.verdict, each.result and each.result.limit) for id, each in outcomes.items()}
        assert endings == {"spins": ("time_limit", "cpu_time"), "sleeps": ("time_limit", "timeout")}
