"""What the tests of the fork server share."""

from pathlib import Path

from sandyard import Config, Sandbox

FORKING = Config(provider="local")
NOT_FORKING = FORKING.merge(providers={"local": {"fork_server": False}})


def is_fork(box):
    return "sandyard-fork" in box.run("cat /proc/1/cmdline").stdout


def forked(config=FORKING, **fields):
    """Start a sandbox that is a fork."""
    Sandbox.start(config, **fields).close()
    box = Sandbox.start(config, **fields)
    assert is_fork(box)
    return box


def template_of(box):
    """Return the folder in /proc of the template from which a sandbox was forked."""
    guest = Path(f"/proc/{box._session.instance._pid}")
    return guest.with_name((guest / "stat").read_text().rpartition(")")[2].split()[1])
