"""Harbor's command line runs the tasks in harbor_tasks/ in Sandyard's sandboxes."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from servers.apt_repository import AptRepository

from sandyard import Config, Sandbox

if not importlib.util.find_spec("harbor"):
    pytest.skip("Harbor is not installed: run `make test-adapters`", allow_module_level=True)

pytestmark = pytest.mark.docker
TASKS = Path(__file__).with_name("harbor_tasks")


@pytest.mark.usefixtures("provider_in_environment")
def test_the_oracle_scores_one_and_doing_nothing_scores_zero(project, tmp_path):
    (project / "job.json").write_text(json.dumps({"agents": [{"name": "oracle"}, {"name": "nop"}]}))
    command = [Path(sys.executable).with_name("harbor"), "run", "--path", TASKS, "--config", "job.json", "--yes"]
    with AptRepository(tmp_path / "apt") as repository:
        (project / "sandyard.toml").write_text(
            f'labels.job = "{tmp_path.name}"\nnetwork.allow = ["127.0.0.1:{repository.port}"]\n'
            "providers.local.pull = false\nproviders.docker.pull = false\n"
        )
        variables = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HOME": str(tmp_path)}
        run = subprocess.run(
            [*command, "--env", "sandyard.adapters.harbor:Environment"],
            env={**os.environ, **variables, "TEST_APT_REPOSITORY": repository.url},
            capture_output=True,
            text=True,
            timeout=900,
        )
    assert run.returncode == 0, run.stdout + run.stderr
    trials = [json.loads(path.read_text()) for path in project.glob("jobs/*/*/result.json")]
    assert [trial["exception_info"] for trial in trials] == [None] * 6
    assert {(t["task_name"], t["agent_info"]["name"]): t["verifier_result"]["rewards"]["reward"] for t in trials} == {
        (task.name, agent): reward for task in TASKS.iterdir() for agent, reward in (("oracle", 1), ("nop", 0))
    }
    assert {"greeter.deb", "privileged.deb"} <= {Path(path).name for path in repository.requests}
    assert (run.stdout + run.stderr).count("asks for a public network") == 1
    assert not Sandbox.list({"job": tmp_path.name}, config=Config.load())
