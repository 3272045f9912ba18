"""Keeps the throw-away thread out of the list of conversations."""

from typing import Any

from sandyard.agent.rewind import TurnMiddleware
from sandyard.agent.scope import is_lasting
from sandyard.backends.scopes import running_thread


class LastingTurns(TurnMiddleware):
    def before_agent(self, state: Any, runtime: Any) -> None:
        if is_lasting(running_thread()):
            super().before_agent(state, runtime)

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        if is_lasting(running_thread()):
            await super().abefore_agent(state, runtime)
