"""What the benchmarks make of their samples. Nothing is timed here."""

import os
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command
from benchmarks import chart, report
from benchmarks.figures import MB, Figure, Samples, rounded
from benchmarks.measure import Row, measure
from benchmarks.subjects import (
    BARE,
    DOCKER,
    EMPTY_HANDLER,
    INSPECT_LOCAL,
    LOCAL,
    PLAIN,
    RELEASE,
    SANDLOCK,
    SERVE,
    SWE_REX,
)
from benchmarks.targets import judge
from benchmarks.trials import Subject, batch, calls, timed

SVG = "{http://www.w3.org/2000/svg}"


def taken(values):
    return {subject.name: Samples(samples) for subject, samples in values.items()}


def outcomes(results):
    return [(verdict.subject, verdict.reached, verdict.is_missed) for verdict in judge(results)]


@pytest.mark.parametrize(("size", "median", "p99"), [(1, 1, 1), (20, 10.5, 20), (100, 50.5, 99), (201, 101, 199)])
def test_statistics(size, median, p99):
    samples = Samples(list(range(size, 0, -1)))
    assert (samples.median, samples.p99) == (median, p99)


def test_numbers_keep_three_digits():
    assert [rounded(each) for each in (0, 0.04567, 9.996, 72.34, 4586)] == ["0.00", "0.0457", "10.0", "72.3", "4,586"]


def test_each_subject_is_held_to_each_ratio():
    results = {Figure.EXECUTE: taken({LOCAL: [2], DOCKER: [3], BARE: [1], SWE_REX: [12]})}
    assert outcomes(results) == [(LOCAL, 2, False), (DOCKER, 3, True)]


def test_a_peer_that_was_left_out_gives_no_ratio():
    assert outcomes({Figure.FRESH: taken({LOCAL: [1]})}) == [(LOCAL, None, False)]


@pytest.mark.parametrize(("seconds", "ending"), [(3, ["1.50", "met"]), (5, ["2.50", "MISSED"])])
def test_an_aim_is_shown_but_only_the_target_is_judged(seconds, ending):
    line = report.verdict_table(judge({Figure.FRESH: taken({LOCAL: [seconds], SANDLOCK: [2]})})).splitlines()[-1]
    assert [cell.strip() for cell in line.split("|")[3:-1]] == ["sandlock", "2.00", "1.00", *ending]


def test_a_batchs_cpu_is_held_to_the_release_and_to_a_rate():
    results = {Figure.TASK_CPU: taken({LOCAL: [0.0025], RELEASE: [0.02]})}
    assert outcomes(results) == [(LOCAL, 1 / 8, False), (LOCAL, 0.0025, True)]
    assert "2.50 ms, or 400 tasks a second" in report.verdict_table(judge(results))


@pytest.mark.parametrize(("seconds", "reached", "is_missed"), [(3, 0, False), (13, 5, False), (14, 5.5, True)])
def test_the_sdks_own_cost_is_not_held_against_the_server(seconds, reached, is_missed):
    results = {Figure.LOGIN_SHELL: taken({SERVE: [seconds], LOCAL: [2], EMPTY_HANDLER: [3]})}
    assert outcomes(results) == [(SERVE, reached, is_missed)]
    assert "after subtracting empty handler" in report.verdict_table(judge(results))


@pytest.mark.parametrize(("seconds", "is_missed"), [(2, False), (2.1, True)])
def test_run_code_is_held_to_half_of_a_batchs_rate(seconds, is_missed):
    assert outcomes({Figure.PROGRAMS: taken({SERVE: [seconds], LOCAL: [1]})}) == [(SERVE, seconds, is_missed)]


@pytest.mark.parametrize(("seconds", "is_missed"), [(1.5, False), (1.6, True)])
def test_an_evaluation_is_held_to_inspects_own_local_sandbox(seconds, is_missed):
    results = {Figure.EVALUATION: taken({LOCAL: [seconds], INSPECT_LOCAL: [1]})}
    assert outcomes(results) == [(LOCAL, seconds, is_missed)]


def test_a_checkout_without_the_release_leaves_it_out(monkeypatch, capsys):
    monkeypatch.setattr(batch, "RELEASE_COMMIT", "0" * 40)
    assert measure(Row(batch.own_cpu, [RELEASE], rounds=1)) == {}
    assert "git fetch --unshallow" in capsys.readouterr().out


def test_a_busy_p99_is_held_to_the_same_subjects_idle_median():
    results = {
        Figure.IDLE: taken({LOCAL: [1, 1, 50], DOCKER: [2]}),
        Figure.BUSY_UP: taken({LOCAL: [1, 1, 12], DOCKER: [1, 1, 12]}),
    }
    assert outcomes(results) == [(LOCAL, 12, True), (DOCKER, 6, False)]


def test_memory_is_judged_by_its_largest_sample():
    results = {Figure.GUEST_MEMORY: taken({LOCAL: [MB, MB, 16 * MB], DOCKER: [14 * MB]})}
    assert outcomes(results) == [(LOCAL, 16 * MB, True), (DOCKER, 14 * MB, False)]


def test_a_wrong_answer_gives_no_sample():
    with pytest.raises(RuntimeError, match="wrong answer: 7"):
        timed(lambda: 7, lambda answer: answer == 8)


def test_only_the_warm_up_is_dropped():
    @contextmanager
    def counting(subject):
        numbers = count()
        yield lambda: [(Figure.LS, next(numbers))]

    results = measure(Row(counting, [LOCAL, PLAIN], rounds=2, burst=2, warm_up=3))
    assert results == {Figure.LS: taken({LOCAL: [3, 4, 5, 6], PLAIN: [3, 4, 5, 6]})}


def test_a_worker_that_cannot_start_its_subject_ends_the_row():
    with pytest.raises(RuntimeError, match="worker for broken failed"):
        measure(Row(calls.execute, [Subject("broken", os.getpid, Path(sys.executable))], rounds=1))


def test_the_chart_draws_bars_in_proportion_and_shortest_first():
    results = dict.fromkeys(chart.PANELS, taken({PLAIN: [0.08], LOCAL: [0.002], SWE_REX: [0.008]}))
    panels = ElementTree.fromstring(chart.draw(results)).findall(f"{SVG}g")
    assert len(panels) == len(chart.PANELS)
    assert [float(bar.get("width")) for bar in panels[0].iter(f"{SVG}rect")] == [5, 20, 200]
    assert [text.text for text in panels[0].iter(f"{SVG}text")][1:3] == [LOCAL.name, "2.00 ms"]


def test_the_chart_leaves_out_a_row_that_was_skipped():
    results = {figure: taken({LOCAL: [1]}) for figure in chart.PANELS if figure != Figure.HUMANEVAL_PYTHON}
    panels = ElementTree.fromstring(chart.draw(results)).findall(f"{SVG}g")
    assert [panel[0].text for panel in panels] == [chart.PANELS[figure] for figure in results]


@pytest.mark.parametrize("arguments", [[], ["guest"], ["--rounds", "1"], ["--no-peers"]])
@pytest.mark.parametrize(("size", "status"), [(MB, 0), (20 * MB, 1)])
def test_a_miss_fails_the_run_and_only_a_full_run_draws(arguments, size, status, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "measure", lambda row: {Figure.GUEST_MEMORY: taken({LOCAL: [MB], DOCKER: [size]})})
    monkeypatch.setattr(command, "CHART", tmp_path / "speed.svg")
    monkeypatch.setattr(command.chart, "draw", repr)
    monkeypatch.setattr(command.peers, "PYTHON", Path(sys.executable))
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    assert command.main() == status
    assert capsys.readouterr().out.count("MISSED") == status
    assert command.CHART.exists() == (not arguments)
