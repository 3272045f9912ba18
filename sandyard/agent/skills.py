"""Skill folders, as read-only mounts under `/skills`."""

from pathlib import Path

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.settings.config import Config, Mount

SKILLS = "/skills"


def with_skills(config: Config) -> Config:
    """The settings that an agent's sandboxes really have. Applying it twice changes nothing."""
    folders = list(dict.fromkeys(config.agent.skills))
    skills = [skill for folder in folders for skill in _skills_in(folder)]
    # A change of mounts costs each conversation its sandbox. Mounted whole, a lone collection can grow without that.
    is_lone_collection = len(folders) == 1 and skills != folders
    wanted = [(SKILLS, folders[0])] if is_lone_collection else [(f"{SKILLS}/{skill.name}", skill) for skill in skills]
    mounts = dict(config.mounts)
    for point, source in wanted:
        mount = Mount(source, read_only=True)
        if mounts.setdefault(point, mount) != mount:
            raise ConfigError(f"agent.skills: both {source} and {mounts[point].source} would be {point}. Rename one")
    return config.merge(mounts=mounts) if wanted else config


def _skills_in(folder: Path) -> list[Path]:
    files = [*folder.glob("SKILL.md")] or sorted(folder.glob("*/SKILL.md"))
    if not files:
        raise ConfigError(f"agent.skills: no SKILL.md is in {folder} or in a folder of it. Name a folder that has one")
    return [file.parent for file in files]
