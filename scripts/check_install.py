#!/usr/bin/env python3
"""Install Sandyard as a user would, in a clean environment outside the checkout, and run a job with it.

Usage: check_install.py [wheel] [git] [extras] [neighbours]

  wheel       builds the wheel, checks its files, compares it with one from the sdist, and installs the tested versions
  git         installs the last commit from git+file://, with the newest versions that its requirements allow
  extras      resolves all extras together, and those for development with constraints.txt, and tries each one alone
  neighbours  installs the wheel with [all] beside the newest Harbor and fastmcp, and uses them together
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ("--constraint", CHECKOUT / "constraints.txt")
JOB = "import os, sys\nprint(os.getcwd(), os.path.exists(sys.argv[1]))\n"
NEEDING_EXTRA = {
    "acp": "sandyard.agent.acp.server",
    "daytona": "sandyard.sandboxes.providers.daytona.account",
    "e2b": "sandyard.sandboxes.providers.e2b.account",
    "inspect": "sandyard.adapters.inspect_ai",
    "kubernetes": "sandyard.sandboxes.providers.kubernetes.cluster, sandyard.sandboxes.providers.kubernetes.stream",
    "mcp": "sandyard.mcp_server.server, sandyard.agent.tools.mcp, sandyard.agent.tools.mcp_connection",
    "modal": "sandyard.sandboxes.providers.modal.account",
    "otel": "opentelemetry.trace",
    "postgres": "sandyard.agent.storage.postgres",
    "pydantic-ai": "sandyard.adapters.pydantic_ai",
    "remote": "websockets.asyncio.client",
    "server": "sandyard.server.main",
    "testing": "sandyard.testing",
}
HARBORS_PYTHON = (3, 12)
NEIGHBOURS = ("harbor>=0.26", "fastmcp>=4")


def check_wheel(scratch: Path) -> None:
    output_of(sys.executable, "-m", "hatchling", "build", "--directory", scratch, cwd=CHECKOUT)
    [wheel], [sdist] = scratch.glob("*.whl"), scratch.glob("*.tar.gz")

    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    about = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    expected = set(output_of("git", "ls-files", "sandyard", cwd=CHECKOUT).splitlines()) | {"sandyard/py.typed"}
    expected |= {f"{about}/{name}" for name in ("METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE")}
    require(held == expected, f"the wheel lacks {sorted(expected - held)}, and has {sorted(held - expected)} to spare")

    pip(sys.executable, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", scratch / "again", sdist)
    require((scratch / "again" / wheel.name).read_bytes() == wheel.read_bytes(), "the sdist gives another wheel")

    install_and_use(scratch, wheel, *CONSTRAINTS)


def check_git(scratch: Path) -> None:
    install_and_use(scratch, f"git+{CHECKOUT.as_uri()}")


def check_extras(scratch: Path) -> None:
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    python = new_environment(scratch)
    pip(python, "install", "--dry-run", f"{CHECKOUT}[dev,docs]", *CONSTRAINTS)
    pip(python, "install", "--dry-run", f"{CHECKOUT}[{','.join(extras)}]")

    # Try each extra alone: when all are installed, one could depend on a package that only another declares.
    pip(python, "install", "--no-compile", CHECKOUT)
    for extra in sorted(extras.keys() - {"all", "dev", "docs", "harbor"}):  # `neighbours` has Harbor.
        copy = shutil.copytree(scratch / "venv", scratch / extra, symlinks=True, copy_function=os.link)
        pip(copy / "bin/python", "install", "--no-compile", f"{CHECKOUT}[{extra}]")
        output_of(copy / "bin/python", "-c", f"import {NEEDING_EXTRA[extra]}", cwd=scratch)


def check_neighbours(scratch: Path) -> None:
    output_of(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", scratch, cwd=CHECKOUT)
    [wheel] = scratch.glob("*.whl")
    install_and_use(scratch, f"{wheel}[all]", *NEIGHBOURS, base=python_for_harbor(scratch))
    pip(scratch / "venv/bin/python", "check")

    modules = [NEEDING_EXTRA[extra] for extra in NEEDING_EXTRA if extra not in ("inspect", "pydantic-ai", "testing")]
    as_user(scratch, "python", "-c", f"import harbor.environments.base, {', '.join(modules)}")
    seen = as_user(scratch, "python", CHECKOUT / "scripts/use_with_fastmcp.py")
    require(seen == "/workspace\n[Exit code 0]\n42\n5\n", f"Sandyard and fastmcp printed {seen!r}")


def python_for_harbor(scratch: Path) -> str | Path:
    """Return this Python if Harbor runs on it. Otherwise install one from conda-forge."""
    if sys.version_info >= HARBORS_PYTHON:
        return sys.executable
    version = ".".join(map(str, HARBORS_PYTHON))
    require(bool(shutil.which("micromamba")), f"Harbor needs Python {version}. Use that, or install micromamba")
    channel = ("--override-channels", "--channel", "conda-forge")
    output_of("micromamba", "create", "--yes", "--prefix", scratch / "python", *channel, f"python={version}")
    return scratch / "python/bin/python"


def install_and_use(scratch: Path, *requirement: str | Path, base: str | Path = sys.executable) -> None:
    python = new_environment(scratch, base)
    # Compiling every dependency would take longer than all the rest.
    pip(python, "install", "--no-compile", *requirement)

    home = scratch / "home"
    home.mkdir()
    (home / "job.py").write_text(JOB)

    as_user(scratch, "sandyard", "init")
    seen = as_user(scratch, "sandyard", "run", "job.py", home)
    require(seen == "/workspace False\n", f"the job did not run in a sandbox: it printed {seen!r}")

    recorded = as_user(
        scratch, "python", "-c", "import importlib.metadata as m; print('sandyard', m.version('sandyard'))"
    )
    require(as_user(scratch, "sandyard", "--version") == recorded, f"--version does not say {recorded}")
    # These commands must work with no extra installed.
    as_user(scratch, "sandyard", "--help")
    as_user(scratch, "python", "-c", "from sandyard.agent import *; from sandyard.backends import *")


def as_user(scratch: Path, program: str, *arguments: str | Path) -> str:
    """Run one of the environment's programs in an otherwise empty home folder, and return its output."""
    home = scratch / "home"
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "SANDYARD_PROVIDER": "local"}
    # If Harbor imports LiteLLM, that would otherwise download a list of prices.
    variables["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    return output_of(scratch / "venv/bin" / program, *arguments, cwd=home, env=variables)


def new_environment(scratch: Path, base: str | Path = sys.executable) -> Path:
    """Create an empty virtual environment on the Python `base`, without even pip, and return the path of its Python."""
    output_of(base, "-m", "venv", "--without-pip", scratch / "venv")
    return scratch / "venv/bin/python"


def pip(python: str | Path, *arguments: str | Path) -> None:
    output_of(sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check", *arguments)


def output_of(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    ended = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    require(ended.returncode == 0, f"{' '.join(map(str, command))} exited with {ended.returncode}\n{ended.stdout}")
    return ended.stdout


def require(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(f"The installation check failed: {complaint}")


def main(names: list[str]) -> None:
    checks = {"wheel": check_wheel, "git": check_git, "extras": check_extras, "neighbours": check_neighbours}
    if not set(names) <= set(checks):
        sys.exit(__doc__)
    for name in names or checks:
        with tempfile.TemporaryDirectory(prefix="sandyard-install-") as scratch:
            checks[name](Path(scratch))
        print(f"Installation check passed: {name}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
