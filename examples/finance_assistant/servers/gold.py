"""An MCP server for a simulated gold account. Its price and its money are made up."""

from accounts import Account, open_account, trade
from mcp.server.mcpserver import MCPServer
from pydantic import PositiveInt

GOLD = "grams of gold"
PRICE = 80
INITIAL = {"cash": 10_000, "holdings": {GOLD: 0}}

server = MCPServer("gold", log_level="WARNING")


@server.resource("gold://account")
def statement() -> Account:
    """The account's cash and gold, and the price of a gram."""
    with open_account("gold", INITIAL) as account:
        return {**account, "price": PRICE}


@server.tool()
def buy(grams: PositiveInt, price: int) -> str:
    """Buy gold at the current price of a gram, which is in the resource gold://account."""
    with open_account("gold", INITIAL) as account:
        return trade(account, GOLD, grams, price, PRICE)


@server.tool()
def sell(grams: PositiveInt, price: int) -> str:
    """Sell gold at the current price of a gram, which is in the resource gold://account."""
    with open_account("gold", INITIAL) as account:
        return trade(account, GOLD, -grams, price, PRICE)


if __name__ == "__main__":
    server.run()
