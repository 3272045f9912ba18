"""A conversation's checkpoints: reading its messages, and making an earlier state the latest."""

from itertools import accumulate

from deepagents.graph import DeepAgentState
from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.graph import START, StateGraph

from sandyard.sandboxes.errors import SandyardError


def messages(checkpointer: BaseCheckpointSaver[str], name: str) -> list[AnyMessage]:
    # Checkpoints hold only the changes to the messages, which takes a graph with the agent's state to add up.
    reader = StateGraph(DeepAgentState).add_node("idle", lambda state: None).add_edge(START, "idle")
    return list(reader.compile(checkpointer).get_state(_at(name)).values.get("messages", []))


def positions(messages: list[AnyMessage]) -> list[int]:
    """Not every message has an id. Tools' results are not counted, since missing ones are filled in later."""
    return list(accumulate(int(message.type != "tool") for message in messages))


def before_input(checkpointer: BaseCheckpointSaver[str], name: str, checkpoint: str) -> CheckpointTuple:
    """The state that the run which wrote `checkpoint` started from."""
    found = _require(checkpointer, _at(name, checkpoint_id=checkpoint))
    while found.metadata.get("source") != "input":
        found = _require(checkpointer, found.parent_config)
    if found.parent_config is None:
        return CheckpointTuple(_at(name), empty_checkpoint(), {"step": -1, "parents": {}})
    return _require(checkpointer, found.parent_config)


def make_latest(checkpointer: BaseCheckpointSaver[str], name: str, earlier: CheckpointTuple) -> None:
    """In one write, which deletes nothing."""
    # A sibling and not a child, which would inherit the writes that were made on top of `earlier`.
    now = empty_checkpoint()
    twin = earlier.checkpoint.copy()
    twin["id"], twin["ts"] = now["id"], now["ts"]
    checkpointer.put(earlier.parent_config or _at(name), twin, {**earlier.metadata, "source": "fork"}, {})


def _at(name: str, **more: str) -> RunnableConfig:
    return {"configurable": {"thread_id": name, "checkpoint_ns": "", **more}}


def _require(checkpointer: BaseCheckpointSaver[str], config: RunnableConfig | None) -> CheckpointTuple:
    if found := config and checkpointer.get_tuple(config):
        return found
    raise SandyardError("The history at that turn was not saved. Choose another turn")
