"""Reads the `WORKDIR`, `USER` and `ENTRYPOINT` of a Dockerfile, none of which applies in a root sandbox."""

import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path

from e2b_dockerfile_utils import ShellLex, parse_dockerfile_ast

from sandyard import ConfigError


@dataclass
class Stage:
    """What a stage of a Dockerfile sets, itself or through the stages that it starts from."""

    workdir: str | None = None
    user: str | None = None
    entrypoint: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)


def last_stage(dockerfile: Path) -> Stage:
    """Return the stage that becomes the image. What its base image sets is not known.

    Raises:
        ConfigError: The file cannot be parsed, or its `WORKDIR` or `USER` needs a variable of the base image.
    """
    try:
        stage = _parse(dockerfile.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ConfigError(f"{dockerfile}: {error}") from None
    for name, value in (("WORKDIR", stage.workdir), ("USER", stage.user)):
        if value and "$" in value:
            raise ConfigError(f"{dockerfile}: {name} {value} has a variable that the file does not set. Set it by ENV")
    return stage


def _parse(text: str) -> Stage:
    tree = parse_dockerfile_ast(text)
    stages: dict[str, Stage] = {}
    global_arguments: dict[str, str] = {}
    stage, arguments = Stage(), global_arguments

    def expand(word: str) -> str:
        return ShellLex(tree.escape_token, env=arguments | stage.env, skip_unset_env=True).process_word(word)

    for step in tree.instructions:
        match step.name, step.args:
            case "FROM", [base, *alias]:
                stage, arguments = Stage(), global_arguments
                parent = stages.get(expand(base).lower(), stage)
                stage, arguments = replace(parent, env=dict(parent.env)), {}
                if alias:
                    stages[alias[-1].lower()] = stage
            case "ARG", words:
                for name, has_default, default in (word.partition("=") for word in words):
                    arguments[name] = expand(default) if has_default else global_arguments.get(name, "")
            case "ENV", words:
                stage.env |= {name: expand(value) for name, value in zip(words[::3], words[1::3], strict=True)}
            case "WORKDIR", [folder]:
                stage.workdir = posixpath.normpath(posixpath.join(stage.workdir or "/", expand(folder)))
            case "USER", [user]:
                stage.user = expand(user)
            case "ENTRYPOINT", words:
                stage.entrypoint = tuple(words) if step.json else ("/bin/sh", "-c", *words)
    return stage
