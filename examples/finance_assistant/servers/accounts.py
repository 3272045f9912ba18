"""Stores each account in ../state, which the sandbox cannot see, and checks its trades."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mcp.server.mcpserver.exceptions import ToolError

STATE = Path(__file__).resolve().parents[1] / "state"

Account = dict[str, Any]


@contextmanager
def open_account(name: str, initial: Account) -> Iterator[Account]:
    """Yield the account, and save it unless the block raises. Other calls wait until the block ends."""
    STATE.mkdir(exist_ok=True)
    with closing(sqlite3.connect(STATE / "accounts.sqlite")) as database, database:
        database.execute("BEGIN IMMEDIATE")
        database.execute("CREATE TABLE IF NOT EXISTS accounts (name TEXT PRIMARY KEY, json TEXT)")
        row = database.execute("SELECT json FROM accounts WHERE name = ?", [name]).fetchone()
        account = json.loads(row[0] if row else json.dumps(initial))
        yield account
        database.execute("REPLACE INTO accounts VALUES (?, ?)", [name, json.dumps(account)])


def trade(account: Account, asset: str, amount: int, price: int, market_price: int) -> str:
    """Buy `amount` of the asset, or sell if it is negative. The price that the user approved must still hold."""
    cash, held = account["cash"] - amount * price, account["holdings"][asset] + amount
    if price != market_price:
        raise ToolError(f"The price is {market_price}, not {price}. Nothing was traded.")
    if cash < 0 or held < 0:
        raise ToolError(f"You do not hold enough {'cash' if cash < 0 else asset}. Nothing was traded.")
    account["cash"], account["holdings"][asset] = cash, held
    return (
        f"{'Bought' if amount > 0 else 'Sold'} {abs(amount)} {asset} at {price}. You hold {held}, and {cash} in cash."
    )
