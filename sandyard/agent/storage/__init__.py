"""Where conversations and memories are kept: SQLite in the state folder, or the PostgreSQL that `database` names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.store.base import BaseStore

from sandyard.agent.storage import sqlite
from sandyard.sandboxes.errors import ConfigError, needing_extra
from sandyard.sandboxes.settings.agent import AgentSettings


@dataclass(frozen=True)
class Storage:
    """Both serve sync and async callers, on any thread or loop."""

    checkpointer: BaseCheckpointSaver[str]
    store: BaseStore


@contextmanager
def open_storage(settings: AgentSettings) -> Iterator[Storage]:
    """Create the tables if need be. Any number of processes may do so at once."""
    if settings.database is None:
        opening = sqlite.connect()
    else:
        if not settings.database.startswith(("postgresql://", "postgres://")):
            raise ConfigError("agent.database: must start with postgresql://. Leave it out to use SQLite")
        with needing_extra("postgres", "agent.database: PostgreSQL"):
            from sandyard.agent.storage import postgres
        opening = postgres.connect(settings.database)
    with opening as (checkpointer, store):
        yield Storage(checkpointer, store)
