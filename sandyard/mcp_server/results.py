"""What a tool gives back."""

from mcp.types import CallToolResult, ImageContent, TextContent


def answer(text: str, *images: ImageContent, is_error: bool = False) -> CallToolResult:
    # A host's path that is not UTF-8 holds surrogates, on which the SDK's writer would fail and end the connection.
    sendable = text.encode(errors="backslashreplace").decode()
    return CallToolResult(content=[TextContent(type="text", text=sendable), *images], isError=is_error)


def failure(reason: str) -> CallToolResult:
    return answer(f"Error: {reason}", is_error=True)
