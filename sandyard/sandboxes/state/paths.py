"""The paths on the host where Sandyard reads its configuration and stores its state."""

import functools
import os
from pathlib import Path


def state_folder() -> Path:
    """Return `SANDYARD_HOME`, or the platform's usual folder for application state. The folder may not exist yet."""
    if home := os.environ.get("SANDYARD_HOME"):
        return Path(home).expanduser().absolute()
    return _usual_state_folder(os.environ.get("HOME"), os.environ.get("XDG_STATE_HOME"))


@functools.lru_cache(maxsize=1)
def _usual_state_folder(*variables: str | None) -> Path:
    """Ask platformdirs, which is slow enough to matter in a batch. `variables` are what its answer depends on."""
    import platformdirs

    return platformdirs.user_state_path("sandyard")


def dotenv_file() -> Path:
    return Path.cwd() / ".env"


def default_config_file() -> Path:
    return Path.cwd() / "sandyard.toml"
