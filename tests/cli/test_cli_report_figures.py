"""The report's statistics agree with slow, exact methods, and need no more memory for more lines."""

import io
import itertools
import json
import math
import random
import statistics
import tracemalloc
from fractions import Fraction

import pytest

from sandyard import ConfigError
from sandyard.cli.reporting import reading, spread, wording
from sandyard.cli.reporting.groups import Groups, pass_at_k
from sandyard.cli.reporting.page import page
from sandyard.cli.reporting.reading import ResultsReader
from sandyard.cli.reporting.spread import Spread
from sandyard.cli.reporting.summary import summarise

GOOD = b'{"version": 1, "id": 1, "exit_code": 0}\n'


def read(data):
    return summarise(ResultsReader(io.BytesIO(data), "results"), ())


def with_keys(**keys):
    return json.dumps(json.loads(GOOD) | keys).encode() + b"\n"


@pytest.mark.parametrize("n", range(1, 10))
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_pass(n):
    for c, k in itertools.product(range(n + 1), range(1, n + 1)):
        draws = list(itertools.combinations([True] * c + [False] * (n - c), k))
        assert pass_at_k(n, c, k) == pytest.approx(sum(map(any, draws)) / len(draws), rel=1e-12, abs=0)


@pytest.mark.parametrize(("n", "c", "k"), [(10**9, 1, 1), (10**6, 3, 1000), (10**6, 999_000, 2), (5000, 4, 2500)])
def test_pass_at_k_is_accurate_for_large_groups(n, c, k):
    exact = 1 - Fraction(math.comb(n - c, k), math.comb(n, k))
    assert pass_at_k(n, c, k) == pytest.approx(float(exact), rel=1e-12, abs=0)


def test_groups_are_ranked_and_binned_by_pass_rate():
    groups = Groups()
    for name, samples, passes in [("all", 4, 4), ("most", 20, 19), ("one", 20, 1), ("few", 2, 0), ("many", 9, 0)]:
        groups.add(name, samples=samples, passes=passes)
    groups.add("only errors", samples=0, passes=0)
    assert [name for name, _ in groups.hardest(10)] == ["many", "few", "one", "most"]
    assert groups.by_pass_rate() == [2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1]
    assert [(k, covered) for k, _, covered in groups.estimates(())] == [(1, 5), (2, 5), (5, 3), (10, 2), (20, 2)]


@pytest.mark.parametrize(("count", "error"), [(2, 1e-12), (10_000, 1e-12), (10_001, 0.01), (30_000, 0.01)])
@pytest.mark.parametrize("zeros", [0, 0.6])
def test_quantiles_are_within_the_stated_error(count, error, zeros):
    chance, found = random.Random(count), Spread()
    values = [0 if chance.random() < zeros else chance.lognormvariate(0, 4) for _ in range(count)]
    for value in values:
        found.add(value)
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    quantiles = found.quantiles()
    assert (quantiles.pop("min"), quantiles.pop("max")) == (min(values), max(values))
    assert quantiles == pytest.approx({"median": cuts[49], "p90": cuts[89], "p99": cuts[98]}, rel=error)
    assert found.is_exact == (count <= 10_000)


def test_a_share_is_never_rounded_to_all_or_none():
    assert list(map(wording.percent, [0, 1e-5, 0.5, 1 - 1e-5, 1])) == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]


def test_memory_does_not_grow_with_the_number_of_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(spread, "EXACT_VALUES", 100)

    def peak(count):
        with (path := tmp_path / "results").open("wb") as file:
            for n in range(count):
                kinds = [{}, {"verdict": "wrong_answer"}, {"error": "lost", "started": True}]
                if n % 4 == 0:
                    file.write(with_keys(id=n, error="busy", started=False))
                file.write(with_keys(id=n, group=n % 10 if n % 2 else None, duration=1 + n / count, **kinds[n % 3]))
        with path.open("rb") as file:
            tracemalloc.start()
            try:
                assert summarise(ResultsReader(file, "results"), ()).tasks == count
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    few = peak(500)
    assert peak(5000) - few < 4500  # under one byte for each extra line


def test_long_names_are_bounded_and_stay_distinct():
    groups = read(b"".join(with_keys(group="\ud800" * 10_000 + end) for end in "aab")).groups.named
    assert sorted(score.samples for score in groups.values()) == [1, 2]
    assert max(map(len, groups)) < 250


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"id": 1, "command": "true"}\n', "this is a task, not a result"),
        (b'{"id": 1, "python": "pass"}', "this is a task, not a result"),
        (b'{"version": 2}\n', "version 2.*Upgrade"),
        (b'{"version": 1, "exit_code": 0}\n', "not a result of a batch"),
        (b"[1]\n", "not a JSON object"),
        (b"id,verdict", "not valid JSON"),
        (GOOD[:20] + b"\n" + GOOD, "not valid JSON"),
        (GOOD.strip() * 2, "not valid JSON"),
        (GOOD.replace(b"\n", b"\r") * 2, "CR alone"),
        (GOOD.decode().encode("utf-16"), "not UTF-8"),
        (b"[" * 200_000 + b"\n", "nested too deeply|not valid JSON"),
        (GOOD.replace(b"0", b"9" * 5000), "too many digits"),
        (with_keys(checksum="00000000"), "damaged or was edited"),
        *((with_keys(duration=bad), '"duration" must be') for bad in (math.nan, math.inf, -1, 10**400, "1", True)),
        *((with_keys(group=bad), '"group" must be') for bad in ([], True, math.nan)),
        *((with_keys(verdict=bad), '"verdict" must be') for bad in ("great", "", [])),
        *((with_keys(exit_code=bad), '"exit_code" must be') for bad in (None, "0", False)),
        (with_keys(version="1"), '"version" must be'),
        (with_keys(id=None), '"id" must be'),
        (with_keys(limit="other"), '"limit" must be'),
        (with_keys(error="lost", started="no"), '"started" must be'),
        (with_keys(failure="wrong"), '"failure" must be'),
        (with_keys(failure={"actual": 3}), '"actual" must be'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_line_is_refused_with_its_number(line, message):
    with pytest.raises(ConfigError, match=f"^results, line 3: .*({message})"):
        read(GOOD + b"\n" + line)


def test_a_line_past_the_limit_is_refused_without_reading_the_rest(monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_BYTES", 1024)
    file = io.BytesIO(with_keys(stdout="x" * 100_000))
    with pytest.raises(ConfigError, match="line 1: longer than 1 KiB"):
        list(ResultsReader(file, "results"))
    assert file.tell() == 1025


@pytest.mark.parametrize("padding", [b"", b"\0\0\0"])
def test_a_last_line_may_be_cut_anywhere(padding):
    last = with_keys(stdout="é\n", duration=1e-7, limit=None).strip()
    for length in range(0 if padding else 1, len(last)):
        summary = read(GOOD + last[:length] + padding)
        assert (summary.tasks, summary.incomplete_line) == (1, 2)


def test_the_rest_of_a_line_that_arrives_during_the_report_is_not_read():
    class Growing:
        parts = iter([GOOD, GOOD[:20], GOOD[20:], b""])

        def readline(self, _limit):
            return next(self.parts)

    summary = summarise(ResultsReader(Growing(), "results"), ())
    assert (summary.tasks, summary.incomplete_line) == (1, 2)


@pytest.mark.parametrize("values", [[0], [1], [5e-324], [1e18], [0, 5e-324, 1e18], [0, 0.01, 0.02], [3, 3.01]])
def test_histograms_hold_every_task_whatever_the_range(values):
    html = page(read(b"".join(with_keys(duration=value, peak_memory=value) for value in values)), "results")
    tooltips = [part.split()[:3] for part in html.split("<title>")[1:]]
    assert sum(int(count) for count, _, word in tooltips if word == "from") == 2 * len(values)
