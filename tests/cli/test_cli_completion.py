"""What bash is offered at the Tab key, through the script that `--show-completion` prints."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# Bash sets these variables, and calls the function that the script has registered for the command.
PRESS_TAB = """
eval "$(sandyard --show-completion)"
read -r _ _ _ _ complete _ < <(complete -p sandyard)
for line; do
    read -ra COMP_WORDS <<<"$line"
    [[ $line == *" " ]] && COMP_WORDS+=("")
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    "$complete" sandyard
    echo "${COMPREPLY[@]}"
done
"""


def assert_offers(expected):
    variables = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    bash = subprocess.run(["bash", "-c", PRESS_TAB, "bash", *expected], env=variables, capture_output=True, text=True)
    assert bash.stderr == ""
    assert dict(zip(expected, bash.stdout.splitlines(), strict=True)) == expected


def test_subcommands_options_and_providers():
    assert_offers(
        {
            "sandyard ch": "chat",
            "sandyard --version ini": "init",
            "sandyard run --m": "--mount --memory",
            "sandyard run --provider d": "docker daytona",
            "sandyard run ": "",  # which leaves it to bash to offer files
        }
    )


@pytest.mark.local
def test_the_names_of_sandboxes(box):
    assert_offers({"sandyard exec ": "box", "sandyard rm other b": "box", "sandyard create ": ""})
