"""A smolagents agent runs its code on `sandyard serve`, through smolagents' own E2B executor.

    pip install 'smolagents[e2b]' 'e2b-code-interpreter>=2.9.1'
    sandyard serve   # in another terminal; export the three E2B_* variables that it prints
    python examples/smolagents_on_server.py

The model is scripted, so it needs no key. Any of smolagents' models can take its place.

smolagents runs `pip install numpy pillow` in each sandbox. The server's template has both, so no network is needed.
"""

import os
from typing import Any

from smolagents import ChatMessage, CodeAgent, MessageRole, Model

TASK = "How many primes are there below 100, and which is the largest?"

STEPS = [
    "primes = [n for n in range(2, 100) if all(n % d for d in range(2, n))]\nprint(primes[-3:])",
    "final_answer({'count': len(primes), 'largest': max(primes)})",
]


class ScriptedModel(Model):
    """A model that replies with a fixed list of programs, one per reply."""

    def __init__(self, steps: list[str]) -> None:
        super().__init__(model_id="scripted")
        self.steps = iter(steps)

    def generate(self, messages: list[ChatMessage], *args: Any, **options: Any) -> ChatMessage:
        return ChatMessage(role=MessageRole.ASSISTANT, content=f"<code>\n{next(self.steps)}\n</code>")


def main() -> None:
    if not all(map(os.environ.get, ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"])):
        raise SystemExit("Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY, or the SDK will not use your server.")

    with CodeAgent(tools=[], model=ScriptedModel(STEPS), executor_type="e2b") as agent:
        answer = agent.run(TASK)
    print(f"The agent's answer: {answer}")


if __name__ == "__main__":
    main()
