"""An MCP server for a simulated portfolio with stop-loss and take-profit rules. Its funds and prices are made up.

A rule never trades by itself. `check_rules` only proposes a sale, so that the sale waits for approval like any other.
"""

from typing import Any, Literal

from accounts import Account, open_account, trade
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import PositiveInt

Fund = Literal["SOLAR", "SHIPPING"]

# The price on each day. After the last day, the prices repeat.
PRICES = {"SOLAR": [50, 44, 47, 55, 62], "SHIPPING": [20, 21, 25, 23, 19]}
INITIAL = {"day": 0, "cash": 5_000, "holdings": {"SOLAR": 100, "SHIPPING": 200}, "rules": {}}

server = MCPServer("portfolio", log_level="WARNING")


def prices(account: Account) -> dict[str, int]:
    return {fund: days[account["day"] % len(days)] for fund, days in PRICES.items()}


@server.resource("portfolio://holdings")
def holdings() -> Account:
    """The portfolio's cash, units and rules, and today's prices."""
    with open_account("portfolio", INITIAL) as account:
        return {**account, "prices": prices(account)}


@server.tool()
def buy(fund: Fund, units: PositiveInt, price: int) -> str:
    """Buy units of a fund at today's price, which is in the resource portfolio://holdings."""
    with open_account("portfolio", INITIAL) as account:
        return trade(account, fund, units, price, prices(account)[fund])


@server.tool()
def sell(fund: Fund, units: PositiveInt, price: int) -> str:
    """Sell units of a fund at today's price, which is in the resource portfolio://holdings."""
    with open_account("portfolio", INITIAL) as account:
        return trade(account, fund, -units, price, prices(account)[fund])


@server.tool()
def set_rule(fund: Fund, stop_loss: PositiveInt, take_profit: PositiveInt) -> str:
    """Set the prices at which to propose selling all of a fund. This replaces the fund's earlier rule."""
    if stop_loss >= take_profit:
        raise ToolError("The stop-loss must be below the take-profit.")
    with open_account("portfolio", INITIAL) as account:
        account["rules"][fund] = {"stop_loss": stop_loss, "take_profit": take_profit}
    return f"A sale of {fund} will be proposed at {stop_loss} or less, and at {take_profit} or more."


@server.tool()
def check_rules() -> dict[str, Any]:
    """List the rules that today's prices trigger, each with the arguments for `sell`. This sells nothing."""
    triggered = []
    with open_account("portfolio", INITIAL) as account:
        for fund, rule in account["rules"].items():
            units, price = account["holdings"][fund], prices(account)[fund]
            if units and not rule["stop_loss"] < price < rule["take_profit"]:
                name = "stop-loss" if price <= rule["stop_loss"] else "take-profit"
                triggered.append({"rule": name, "sale": {"fund": fund, "units": units, "price": price}})
    return {"triggered": triggered}


@server.tool()
def next_day() -> str:
    """Move the simulated market on by one day, if the user asks. Call `check_rules` afterwards."""
    with open_account("portfolio", INITIAL) as account:
        account["day"] += 1
        quotes = ", ".join(f"{fund} is at {price}" for fund, price in prices(account).items())
        return f"Day {account['day']}: {quotes}."


@server.prompt()
def review() -> str:
    """Check the rules, and propose the sales that they trigger."""
    return "Review my portfolio: check its rules against today's prices, and propose each sale that they trigger."


if __name__ == "__main__":
    server.run()
