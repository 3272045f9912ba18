"""Defines SandboxFusion's request and reply."""

import base64
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from sandyard.sandboxes.results import Result

MAX_FILES = 1000


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("must be valid Unicode, with no lone surrogate") from None
    return text


def _decoded(text: object) -> bytes:
    if not isinstance(text, str):
        raise ValueError("must be base64 text")
    return base64.b64decode("".join(text.split()), validate=True)


_Text = Annotated[str, AfterValidator(_encodable)]
_Path = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]+$")]
_Base64 = Annotated[bytes, BeforeValidator(_decoded), Field(json_schema_extra={"format": "byte"})]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class RunCodeRequest(BaseModel):
    """A program to run. Unknown keys are ignored, as SandboxFusion ignores them."""

    code: _Text
    language: str = Field(examples=["python"])
    stdin: _Text | None = None
    compile_timeout: _Seconds = 10
    run_timeout: _Seconds = 10
    memory_limit_mb: int = Field(-1, alias="memory_limit_MB", description="0 or less means the server's limit.")
    files: dict[_Path, _Base64 | None] = Field(default_factory=dict, max_length=MAX_FILES)
    fetch_files: list[_Path] = Field(default_factory=list, max_length=MAX_FILES)


class StepResult(BaseModel):
    """How the compiler or the program ended."""

    status: Literal["Finished", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str

    @classmethod
    def of(cls, result: Result) -> Self:
        is_late = result.limit in ("timeout", "cpu_time")
        return cls(
            status="TimeLimitExceeded" if is_late else "Finished",
            execution_time=result.duration,
            return_code=None if is_late else result.exit_code,
            stdout=result.stdout,
            stderr=result.stderr,
        )


class RunCodeReply(BaseModel):
    """The outcome. `Failed` is the program's fault, and `SandboxError` is not."""

    status: Literal["Success", "Failed", "SandboxError"] = "Success"
    message: str = ""
    compile_result: StepResult | None = None
    run_result: StepResult | None = None
    executor_pod_name: str | None = None
    files: dict[str, str] = Field(default_factory=dict)
