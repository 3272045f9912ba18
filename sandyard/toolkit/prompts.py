"""Describes a sandbox to a model. The text never includes a host path, or the value of a variable or a secret."""

from sandyard.sandboxes.errors import ConfigError
from sandyard.sandboxes.providers.enforcement import root_size_in_memory
from sandyard.sandboxes.providers.registry import candidates, provider_class
from sandyard.sandboxes.settings.config import Config
from sandyard.sandboxes.settings.units import finite_or_none, format_size

_MOST_NAMES = 100
_AS_ROOT = (
    "Commands run as root, so you can change any file, and install system packages if the network reaches their "
    "repository. `sudo` works but is not needed. Mounting, raw sockets and changing the network are not possible."
)


def describe_sandbox(
    config: Config, lifetime: str, *, is_timeout_capped: bool = False, has_shell: bool = True, has_files: bool = True
) -> str:
    """Return the system prompt's section on the sandbox. `lifetime` is a sentence on how long its files last.

    `has_shell` and `has_files` say whether the model has a tool that runs commands, and any of the file tools.
    """
    limits = config.limits
    provider = provider_class(candidates(config)[0])
    disk = root_size_in_memory(config) if provider.keeps_root_in_memory else limits.disk
    facts = [
        f"Each command starts a new shell in {config.workdir}, so `cd` and `export` do not carry over."
        + (" Relative paths in the file tools start there too." if has_files else "")
        if has_shell
        else f"Relative paths start in {config.workdir}.",
        lifetime,
        *(
            f"{point} is a shared folder that you can only read."
            if mount.read_only
            else f"{point} is a shared folder: the user sees it, and it outlasts the sandbox. Put results there."
            for point, mount in config._shared_mounts().items()
        ),
        *(
            f"{point} is your private copy of the user's folder. Edit it in place. The user's own files do not change."
            for point in config._copied_mounts()
        ),
        *([] if config._shared_mounts() else ["No folder is shared with the user, so give results in your answer."]),
        f"Stay within these limits: {format_size(limits.memory)} of memory, {limits.cpus:g} CPU, {limits.pids} "
        f"processes and {format_size(disk)} of files outside the shared folders. Those files may count as "
        "memory too.",
        *(_describe_time_limits(config, is_timeout_capped) if has_shell else []),
        *([] if provider.has_writable_root(config) else [_describe_read_only_root(config)]),
        *_describe_installed(config),
        *([_AS_ROOT] if config.user == "root" else []),
        _describe_network(config),
        *(
            f"${name} stands in for a secret. Use it like the real one in a request header or as a Basic password: it "
            f"is replaced on the way to {', '.join(secret.hosts)}, but never in a URL's path or query, or in a body."
            for name, secret in config.secrets.items()
        ),
    ]
    tools = "The shell and the file tools work" if has_shell and has_files else "You work"
    opening = f"## Your sandbox\n\n{tools} in a Linux sandbox, apart from the user's machine."
    return "\n".join([opening, "", *(f"- {fact}" for fact in facts)])


def describe_loss(config: Config, causes: str) -> str:
    """Return the message that tells a model that its sandbox was lost and has been replaced."""
    kept = f" Files under {', '.join(config._shared_mounts())} are intact." if config._shared_mounts() else ""
    if copies := config._copied_mounts():
        kept += f" The user's files were copied to {', '.join(copies)} again, without your changes."
    if config.packages or config.requirements or config.system_packages:
        kept += " The packages that it started with are installed again."
    return (
        f"The previous sandbox was lost ({causes}); this is a new one. "
        f"Its files, installed packages and background processes were lost with it.{kept} Recreate what you need."
    )


def _describe_time_limits(config: Config, is_timeout_capped: bool) -> list[str]:
    timeout, cpu = finite_or_none(config.limits.timeout), finite_or_none(config.limits.cpu_time)
    other = "a shorter" if is_timeout_capped else "another"
    return [
        f"A command is stopped after {timeout:g} s unless you give it {other} timeout."
        if timeout
        else "A command has no timeout unless you give it one.",
        *([f"A command is killed once it has used {cpu:g} s of CPU time."] if cpu else []),
    ]


def _describe_installed(config: Config) -> list[str]:
    facts = []
    if names := _package_names(config):
        facts.append(f"These Python packages are installed, with their dependencies: {_listed(names)}.")
    if config.system_packages:
        facts.append(f"These system packages are installed: {_listed(list(config.system_packages))}.")
    return facts


def _package_names(config: Config) -> list[str]:
    """Return the name and the allowed versions of each package in the settings. URLs and paths are left out."""
    if not (config.packages or config.requirements):
        return []
    from sandyard.sandboxes.settings.requirements import read_requirements, requirement_of

    try:
        requirements = map(requirement_of, read_requirements(config).lines)
    except ConfigError:  # The start of the sandbox reports this.
        return []
    return [
        f"{each.name}{each.specifier}{' (if this system needs it)' if each.marker else ''}" for each in requirements
    ]


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    rest = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest


def _describe_read_only_root(config: Config) -> str:
    return f"You cannot create files or folders directly in /. Write under {config.workdir}, /tmp or $HOME."


def _describe_network(config: Config) -> str:
    if config.network.direct:
        return "The sandbox has network access."
    if not (hosts := config._allowed_hosts()):
        return "The sandbox has no network, so nothing can be downloaded into it."
    listed = ", ".join(host.replace("*", "any public host") if host.split(":")[0] == "*" else host for host in hosts)
    return (
        f"The sandbox reaches only these hosts, on ports 80 and 443 unless one is given: {listed}. Traffic goes "
        "through the proxy in $HTTPS_PROXY, which pip, curl and git use by themselves; DNS, ping and plain sockets do "
        "not work. If the proxy refuses a host with a 403, tell the user, who can add it to `network.allow`."
    )
