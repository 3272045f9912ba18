"""The default database: one file in the state folder, which only its user can read."""

import asyncio
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Literal

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.base import Op, Result
from langgraph.store.sqlite import SqliteStore

from sandyard.agent.storage.database import FORMAT, Parts, ThreadedSaver, check_format
from sandyard.sandboxes import portal, state

_BUSY_SECONDS = 60


@contextmanager
def connect() -> Iterator[Parts]:
    path = _path()
    with ExitStack() as opened:
        with _explaining_failure():
            # Closing any descriptor of a file drops the locks that this process has on it, and `touch` opens none
            # for a file that exists.
            path.touch(0o600)
            # Each guards its connection with a lock of its own, so they cannot share one.
            saver = _Saver(opened.enter_context(closing(_connection(path, "DEFERRED"))))
            store = _Store(opened.enter_context(closing(_connection(path, None))))
            portal.run(_set_up(saver, store))
        yield saver, store


class _Saver(ThreadedSaver, SqliteSaver):
    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        with _explaining_failure(), super().cursor(transaction) as cursor:
            yield cursor


class _Store(SqliteStore):
    def batch(self, ops: Iterable[Op]) -> list[Result]:
        with _explaining_failure():
            return super().batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, ops)


def _path() -> Path:
    return state.folder("agent") / "conversations.sqlite"


def _connection(path: Path, isolation: Literal["DEFERRED"] | None) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=isolation, check_same_thread=False)


async def _set_up(saver: _Saver, store: _Store) -> None:
    def migrate() -> None:
        (found,) = store.conn.execute("PRAGMA user_version").fetchone()
        check_format(found, str(_path()))
        saver.setup()
        store.setup()
        if found < FORMAT:
            store.conn.execute(f"PRAGMA user_version = {FORMAT}")

    # LangGraph's migrations fail when two processes run them at once.
    async with state.locked("database", "sqlite"):
        await portal.in_thread(migrate)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise state.StateError(
            f"Cannot use {_path()}: {error}. If it is damaged, move it away to start with no conversations or memories"
        ) from error
