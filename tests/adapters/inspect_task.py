"""An Inspect evaluation in which a mock model runs one command. As a script, it prints what that command printed."""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

MODEL = "mockllm/model"


def reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content(MODEL, messages[-1].text)
    else:
        output = ModelOutput.for_tool_call(MODEL, "bash", {"command": messages[-1].text})
    output.usage = ModelUsage()  # Without this, the mock model downloads a tokenizer.
    return output


def evaluate(command, target, sandbox, **options):
    samples = [Sample(command, target=target, files={"given.txt": f"sample {number}"}) for number in (1, 2)]
    task = Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox=sandbox)
    (log,) = eval(task, model=get_model(MODEL, custom_outputs=reply), display="none", **options)
    assert log.status == "success", log.error.traceback
    assert log.results.scores[0].metrics["accuracy"].value == 1, [each.messages for each in log.samples]
    return [each.output.completion.strip() for each in log.samples]


if __name__ == "__main__":
    print(evaluate(sys.argv[1], sys.argv[2], ("sandyard", sys.argv[3])))
