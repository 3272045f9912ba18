"""`/memories/`: files in the LangGraph store, which every conversation of one user shares."""

import getpass

from deepagents.backends import StoreBackend
from deepagents.backends.protocol import BackendProtocol
from langgraph.config import get_config
from langgraph.store.base import BaseStore

from sandyard.sandboxes import state
from sandyard.sandboxes.agent_settings import AgentSettings
from sandyard.sandboxes.errors import ConfigError

PROMPT = (
    "Files under /memories/ belong to this user and last from one conversation to the next. Look there when earlier "
    "work or the user's preferences may matter, and write there what is worth knowing next time. Only the file tools "
    "reach them: commands do not."
)


def memory_backend(settings: AgentSettings, store: BaseStore | None) -> BackendProtocol:
    """The user is the run's `user_id`, or else `settings.user`, or else the login name."""
    # A digest, since a namespace allows few characters and gives some of them a meaning.
    return StoreBackend(store=store, namespace=lambda _: ("sandyard", "memories", state.digest(_user(settings))))


def _user(settings: AgentSettings) -> str:
    try:
        user_id = get_config().get("configurable", {}).get("user_id")
    except RuntimeError:  # No graph is running.
        user_id = None
    if user_id is not None:
        return str(user_id)
    try:
        return settings.user or getpass.getuser()
    except (KeyError, OSError):
        raise ConfigError("agent.user: this account has no login name to keep memories under. Set one") from None
