"""Print the seconds that one Inspect evaluation takes in the type of sandbox that the argument names.

In each sample, Inspect copies in a file, a mock model calls the `bash` tool once, and the scorer reads the result.
"""

import sys
from tempfile import TemporaryDirectory

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import sandbox

from benchmarks.trials import timed

SAMPLES = 50
MODEL = "mockllm/model"


def reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content(MODEL, "Done.")
    else:
        output = ModelOutput.for_tool_call(MODEL, "bash", {"command": "echo $((2 * $(cat number))) > answer"})
    output.usage = ModelUsage()  # Without this, the mock model downloads a tokenizer.
    return output


@scorer(metrics=[accuracy()])
def answer_file():
    async def score(state, target):
        return Score(value=(await sandbox().read_file("answer")).strip() == target.text)

    return score


def is_right(logs) -> bool:
    results = logs[0].results
    return bool(results and results.completed_samples == SAMPLES and results.scores[0].metrics["accuracy"].value == 1)


def main() -> None:
    samples = [Sample("Double it.", target=str(2 * each), files={"number": f"{each}\n"}) for each in range(SAMPLES)]
    task = inspect_ai.Task(samples, solver=[use_tools(bash()), generate()], scorer=answer_file(), sandbox=sys.argv[1])
    model = get_model(MODEL, custom_outputs=reply)
    with TemporaryDirectory() as logs:
        print(timed(lambda: inspect_ai.eval(task, model=model, log_dir=logs, display="none"), is_right))


if __name__ == "__main__":
    main()
