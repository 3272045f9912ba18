"""Measures starting a sandbox from a snapshot of 200 MB, beside starting one with no snapshot."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from benchmarks.figures import Figure
from benchmarks.subjects import CONFIGS
from benchmarks.trials import Readings, Sampler, Subject, check, succeeded
from benchmarks.trials.environments import FILES, SIZE
from sandyard import Config, Sandbox

_WRITE_FILES = f"head -c {SIZE} /dev/urandom | split --bytes {SIZE // FILES} --suffix-length 4"


@contextmanager
def start(subject: Subject) -> Iterator[Sampler]:
    config = Config(**CONFIGS[subject.name])
    with Sandbox.start(config) as box:
        written = box.run(_WRITE_FILES)
        check(succeeded(written), written)
        saved = box.snapshot()
    variants = [(Figure.NO_SNAPSHOT_START, None, 0), (Figure.SNAPSHOT_START, saved, FILES)]

    def sample() -> Readings:
        for figure, snapshot, files in random.sample(variants, len(variants)):
            began = perf_counter()
            with Sandbox.start(config, snapshot=snapshot) as box:
                box.run("true")
                yield figure, perf_counter() - began
                counted = box.run("ls | wc -l")
                check(counted.stdout.strip() == str(files), counted)

    try:
        yield sample
    finally:
        saved.delete()
