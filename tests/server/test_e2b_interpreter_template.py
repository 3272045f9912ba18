"""The default template `code-interpreter-v1`, whose packages come from an index on loopback."""

import asyncio
import base64

import pytest
from e2b_code_interpreter import Sandbox
from e2b_code_interpreter.charts import ChartType
from servers import package_index

from sandyard import Config
from sandyard.server.context import Context
from sandyard.server.e2b import default_packages
from sandyard.testing._probes import eventually

pytestmark = [pytest.mark.local, pytest.mark.slow]

# It stands in for e2b-charts, and has the one function that the interpreter calls.
CHARTS = """
import enum
class Kind(str, enum.Enum):
    UNKNOWN = 'unknown'
def chart_figure_to_dict(figure):
    return {'type': Kind.UNKNOWN, 'title': figure.axes[0].get_title(), 'elements': []}
"""
PLOT = "import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.title('T'); plt.show(); 1"


@pytest.fixture
def empty_index(tmp_path, monkeypatch):
    with package_index.PackageIndex(tmp_path / "index") as index:
        package_index.use_only(index.url, tmp_path / "uv-cache", monkeypatch)
        yield index


def test_the_template_has_data_packages_and_keeps_them(data_packages, own_server):
    server = own_server(server={"templates": {}})
    sandbox = Sandbox.create()
    if "are not ready" in server.log:  # A loaded machine can build for longer than a create waits.
        eventually(lambda: "runs without" in server.log)
        sandbox = Sandbox.create()
    assert "runs without e2b-charts" in server.log
    code = "import pandas as pd; pd.DataFrame({'a': [1.5, None], 7: pd.to_datetime(['2020-01-02', None])})"
    frame = sandbox.run_code(code).results[0]
    assert (frame.data, "<table" in frame.html) == ({"a": [1.5, None], "7": ["2020-01-02T00:00:00", None]}, True)
    large = sandbox.run_code("pd.DataFrame({'a': range(200_000)})")
    assert (large.results[0].formats(), large.logs.stderr) == (["text", "html"], [])

    figure, final = sandbox.run_code(PLOT).results
    assert (figure.formats(), figure.is_main_result, final.is_main_result) == (["text", "png"], False, True)
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    sandbox.run_code(f"%%writefile e2b_charts.py\n{CHARTS}")
    chart = sandbox.run_code(PLOT).results[0].chart
    assert (chart.type, chart.title) == (ChartType.UNKNOWN, "T")
    assert len(sandbox.run_code("plt.plot([1]); plt.savefig('f.png')").results) == 1
    for code in ("image.show()", "image.save('i.png')", "image"):
        execution = sandbox.run_code(f"from PIL import Image; image = Image.new('RGB', (2, 2)); {code}")
        assert [each.formats() for each in execution.results] == [["text", "png"]]

    snapshot = sandbox.create_snapshot()
    sandbox.pause()
    assert has_pandas(sandbox.connect())
    assert has_pandas(Sandbox.create(snapshot.snapshot_id))
    assert not has_pandas(Sandbox.create("base"))


def test_the_template_starts_without_packages_that_cannot_be_had(empty_index, own_server):
    server = own_server(server={"templates": {}})
    assert Sandbox.create().run_code("1 + 1").text == "2"
    assert empty_index.requests
    empty_index.requests.clear()
    assert not has_pandas(Sandbox.create())
    assert (empty_index.requests, server.log.count("runs without its packages")) == ([], 1)


def test_a_start_does_not_wait_for_a_silent_index_and_a_later_one_gets_the_packages(empty_index, monkeypatch):
    monkeypatch.setattr(default_packages, "WAIT_SECONDS", 0.2)
    for name in ("matplotlib", "numpy", "pandas", "pillow", "e2b-charts"):
        empty_index.add(name)
    empty_index.may_answer.clear()

    async def main():
        context = Context(Config(provider="local"), "localhost")
        packages = default_packages.DefaultPackages(context)
        try:
            async with asyncio.timeout(120):
                while not empty_index.requests:
                    assert await packages.available(context.config) == []
                    await asyncio.sleep(0.05)
                empty_index.may_answer.set()
                while not (found := await packages.available(context.config)):
                    await asyncio.sleep(0.05)
            assert "e2b-charts" in found
        finally:
            await context.close()

    asyncio.run(main())


def has_pandas(sandbox):
    return sandbox.run_code("import importlib.util; bool(importlib.util.find_spec('pandas'))").text == "True"
