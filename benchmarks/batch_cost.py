"""Print the seconds of CPU that this process spends on each task of a batch. `trials.batch` starts it.

It measures the `sandyard` package of the working folder, so it uses only what the first release has too.
"""

import os
import time
from pathlib import Path

import sandyard

WARM_UP_TASKS, TASKS = 4, 100


def cpu_per_task(count: int) -> float:
    tasks = [{"id": n, "command": "python main.py", "files": {"main.py": f"print({n})"}} for n in range(count)]
    began = time.process_time()
    outcomes = list(sandyard.run_batch(tasks, jobs=os.cpu_count() or 1, provider="local"))
    seconds = time.process_time() - began
    answers = {each.id: each.error or each.result.stdout for each in outcomes}
    if answers != {n: f"{n}\n" for n in range(count)}:
        raise RuntimeError(f"The batch gave wrong answers: {answers}")
    return seconds / count


if __name__ == "__main__":
    if Path(sandyard.__file__).parents[1] != Path.cwd():
        raise RuntimeError(f"{sandyard.__file__} is not the package of the working folder")
    cpu_per_task(WARM_UP_TASKS)
    print(cpu_per_task(TASKS))
