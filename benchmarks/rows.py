"""The benchmark rows, by the name that selects each. Ratios are relative to a row's first non-Sandyard subject."""

import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.measure import Row
from benchmarks.subjects import (
    BARE,
    DOCKER_CLI,
    DOCKER_PEERS,
    EMPTY_HANDLER,
    INSPECT_LOCAL,
    LOCAL,
    LOCAL_SANDBOX,
    PLAIN,
    RELEASE,
    SANDLOCK,
    SANDYARD,
    SERVE,
    SERVER_OFF,
)
from benchmarks.trials import (
    WARM_UP_STARTS,
    batch,
    calls,
    environments,
    evaluation,
    humaneval,
    lifecycle,
    preload,
    proxy,
    search,
    serve,
    snapshots,
    transfers,
)

# Measure memory in a new process, because reuse of freed memory would hide growth.
_FRESH = [replace(subject, python=Path(sys.executable)) for subject in SANDYARD]

ROWS = {
    "execute": Row(calls.execute, [*SANDYARD, BARE, PLAIN, *DOCKER_PEERS], rounds=10, burst=10, warm_up=2),
    "read": Row(calls.read, [*SANDYARD, PLAIN, *DOCKER_PEERS], rounds=5, burst=10, warm_up=2),
    "write": Row(calls.write, [*SANDYARD, PLAIN, *DOCKER_PEERS], rounds=5, burst=10, warm_up=2),
    "edit": Row(calls.edit, [*SANDYARD, PLAIN], rounds=3, burst=10, warm_up=2),
    "ls": Row(calls.ls, [*SANDYARD, PLAIN], rounds=3, burst=10, warm_up=2),
    "start": Row(calls.start, [*SANDYARD, PLAIN, *DOCKER_PEERS], rounds=9, warm_up=WARM_UP_STARTS),
    "fresh": Row(calls.fresh, [LOCAL_SANDBOX, SERVER_OFF, SANDLOCK], rounds=10, burst=10, warm_up=WARM_UP_STARTS),
    "pandas": Row(preload.pandas_job, [LOCAL, BARE], rounds=5, burst=3, warm_up=WARM_UP_STARTS),
    "environment": Row(environments.start, SANDYARD, rounds=11, warm_up=WARM_UP_STARTS),
    "snapshot": Row(snapshots.start, SANDYARD, rounds=11, warm_up=WARM_UP_STARTS),
    "lease": Row(lifecycle.lease, [*SANDYARD, PLAIN], rounds=9, warm_up=WARM_UP_STARTS),
    "bytes": Row(transfers.in_memory, [*SANDYARD, PLAIN], rounds=5),
    "tree": Row(transfers.tree, [*SANDYARD, PLAIN, DOCKER_CLI], rounds=3),
    "stream": Row(transfers.stream, [*_FRESH, DOCKER_CLI], rounds=1, warm_up=0),
    "busy": Row(transfers.busy, SANDYARD, rounds=1, warm_up=0),
    "search": Row(search.grep_and_glob, [*SANDYARD, PLAIN], rounds=3),
    "humaneval": Row(humaneval.all_problems, [LOCAL, BARE], rounds=3, warm_up=0, needs=humaneval.PROBLEMS),
    "batch": Row(batch.own_cpu, [LOCAL, RELEASE], rounds=3, warm_up=0),
    "serve": Row(serve.command, [SERVE, LOCAL_SANDBOX, EMPTY_HANDLER], rounds=10, burst=10, warm_up=3),
    "run_code": Row(serve.programs, [SERVE, LOCAL], rounds=5),
    "inspect": Row(evaluation.fifty_samples, [LOCAL, INSPECT_LOCAL], rounds=5),
    "cli": Row(lifecycle.command_line, [LOCAL, DOCKER_CLI], rounds=15),
    "guest": Row(lifecycle.idle_guest, SANDYARD, rounds=2, warm_up=WARM_UP_STARTS),
    "proxy": Row(proxy.download, [*_FRESH, BARE], rounds=3, warm_up=0),
}
