"""A complete deep agent whose code runs in its thread's sandbox."""

from sandyard.agent.factory import create_sandbox_agent
from sandyard.agent.middleware.paths import RelativePathsMiddleware

__all__ = ["RelativePathsMiddleware", "create_sandbox_agent"]
