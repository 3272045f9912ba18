"""Defines the protocol between the host and the guest: its version, its operations and the guest's settings.

A named sandbox keeps the guest that it started with, so after an upgrade the host may attach to an older one. Never
change what an existing operation takes or returns. Add a new one, list it in `ADDED_IN`, and raise `VERSION`.
"""

from __future__ import annotations

VERSION = 2

READY = b"\x06"  # what a starting guest writes when it can be sent its settings
FORK_ROOT = "/.fork"  # the folder of a fork server's template on which each fork mounts its own root

# The version that introduced each operation added after version 1. A version 1 guest cannot report its version.
ADDED_IN = dict.fromkeys(("expire", "env", "changeable", "usage", "pid", "signal", "python_call", "python_reset"), 2)
ADDED_IN.update(run_task=2, fill_layer=2)

_EVERYDAY_FILE_OPERATIONS = ("stat", "list_folder", "find_paths", "find_lines", "make_folder", "move", "remove")
ADDED_IN.update(dict.fromkeys(_EVERYDAY_FILE_OPERATIONS, 2))
ADDED_IN.update(get_piece=2, put_piece=2, describe=2, watch=2, take_changes=2)

# The operations that the guest runs in its file worker threads, apart from `describe` and `take_changes`.
FILE_OPERATIONS = (
    *("get", "put", "read", "edit", "delete", "ls", "glob", "grep", "fingerprint", "changeable", "pack", "unpack"),
    *_EVERYDAY_FILE_OPERATIONS,
    *("get_piece", "put_piece"),
    *("sync_list", "sync_pack", "sync_apply"),
    *("save", "restore", "fill_layer"),
)

# In a sandbox that has secrets, these variables name the file of certificates that programs should trust.
CA_VARIABLES = """AWS_CA_BUNDLE CARGO_HTTP_CAINFO CURL_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT
REQUESTS_CA_BUNDLE SSL_CERT_FILE""".split()  # noqa: SIM905
# A client adds this header to a CONNECT to say that it will not use TLS in the tunnel.
PLAIN_TUNNEL_HEADER = "sandyard-plain"

# The capabilities that commands have in a sandbox with `user = "root"`, and the number of each.
ROOT_CAPABILITIES = {"CHOWN": 0, "DAC_OVERRIDE": 1, "FOWNER": 3, "FSETID": 4, "KILL": 5, "SETGID": 6, "SETUID": 7}
# The guest fails a call whose `user` cannot be used with this error number, which is Linux's EUSERS.
USER_REFUSED = 87
# If the `user` setting cannot be used, the guest exits with a message that starts with this.
USER_REFUSAL_PREFIX = "user: "

# How many Python sessions a sandbox can have. The guest refuses one more with this error number, Linux's EDQUOT.
MAX_PYTHON_SESSIONS = 32
TOO_MANY_SESSIONS = 122

# The most that one `describe` or `take_changes` call may send, in entries and in bytes.
MAX_DETAILS, MAX_DETAILS_SIZE = 50_000, 16 << 20
# The limits of one `watch` call. Past either, or one of the kernel's, it fails with this error number, Linux's ENOBUFS.
MAX_WATCHED_FOLDERS, MAX_UNREAD_CHANGES = 20_000, 10_000
WATCH_LIMIT = 105

# The timeout of `run_task` does not count waiting for a CPU. The command still ends after this many times its timeout,
# or one that gave itself the lowest priority could wait for ever.
MOST_SLOWDOWN = 100

# Where a sandbox has the virtual environment that holds its Python packages.
PACKAGES_FOLDER = "/.packages"
# Where a snapshot's layer is mounted in the `local` sandbox that fills it, and in a template.
LAYER_FOLDER = "/.layer"


def names_files_of_start(variable: str) -> bool:
    """Return whether an environment variable names files that the guest may read or run while it starts."""
    return variable in ("PATH", "GCONV_PATH", "LOCPATH", *CA_VARIABLES) or variable.startswith("LD_")


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal, TypedDict

    class GuestSettings(TypedDict, total=False):
        """The settings that the host sends to the guest when a sandbox starts.

        `session/boot.py` fills in the keys from `workdir` to `no_proxy`. A provider adds or overrides keys through
        `Instance.guest_settings`.
        """

        workdir: str
        """The folder in which commands start."""
        env: dict[str, str]
        """The environment variables of every command, including the placeholders for secrets."""
        trust: dict[str, str]
        """The arguments of `ca_bundle.install`. Empty if the sandbox has no secrets."""
        limits: dict[str, Any]
        """The fields of the `limits` setting, with sizes in bytes."""
        cpu_count: int
        """How many CPUs programs are told to use. With 0, they count the machine's own."""
        most_cores: int
        """How many of the machine's cores the sandbox runs on, if there is a `cpu_count`."""
        mounts: list[str]
        """The mount points, with parents before their children."""
        synced: list[str]
        """The folders that the guest must create, because the mounts are copied in and not bind-mounted."""
        copied: list[str]
        """The folders of the copied mounts, which the guest must create or empty, and give to the sandbox's user."""
        enforce: list[str]
        """Which of `memory`, `pids` and `disk` the guest must enforce itself."""
        ttl: float | None
        """The number of seconds until the guest ends the sandbox, or `None` for no limit."""
        key: str | None
        """The secret that a client must present to attach, or `None` if the sandbox has no name."""
        user: str
        """The `user[:group]` that a guest started as root switches to. Only `0:0` gives root. Empty gives uid 1000."""
        chosen_user: str
        """The `user` setting, if it names someone other than root. Unlike `user`, it never falls back to another user:
        the sandbox ends if the image has no such user, or if the guest neither is that user nor starts as root."""
        user_name: str
        """The name of the user that the guest adds to the image, in place of `sandbox`. With the `root` profile, the
        guest adds that user too, for calls to name."""
        profile: Literal["default", "root"]
        """The privileges of commands. With `root`, they run as uid 0 with `ROOT_CAPABILITIES`, and `user` is ignored.
        The guest must then start as uid 0 with those capabilities and `SETPCAP`. The root file system must be writable,
        and writable mounts must be synced, not bound, because root may set owners and set-id modes."""
        single_id: bool
        """Whether the sandbox has only one uid and one gid, which own every file. With the `root` profile, changes of
        owner and of user then succeed without effect, and a call that asks for another user is refused."""
        image_is_lower_layer: bool
        """Whether all of the image is a lower layer of a kernel overlay. A write then goes to a copy of the file, and
        never changes a library that the guest has loaded."""
        layer: dict[str, Any]
        """Describes the snapshot's layer that the root has. `parents` maps each folder to which the layer adds files to
        the names that it has without the layer, and `space` is what the layer counts for against the disk limit."""
        new_layer: dict[str, Any]
        """The arguments of `NewLayer`, in a sandbox that is started only to fill a layer."""
        in_memory: list[str]
        """The mount points of file systems that are held in RAM, and whose contents therefore count as memory."""
        has_packages: bool
        """Whether `PACKAGES_FOLDER` has, or is about to get, a virtual environment that commands should use."""
        has_set_gid_folders: bool
        """Whether a writable bind mount has a set-gid folder, so that the guest must answer `chmod` for it."""
        host_servers: list[str]
        """The allowed servers on the host's loopback, each as `address:port`."""
        no_proxy: str
        """The value of `NO_PROXY`. The guest opens its proxy port only if this is given."""
        listen: str | int
        """The address, or inherited file descriptor, of the Unix socket for attaching. Required if there is a `key`."""
        tasks_outside: int
        """How many processes the sandbox's user has in another pid namespace. They are added to `RLIMIT_NPROC`."""
        files: dict[str, str]
        """The text of system files that the guest must write, by path."""
        volumes: list[str]
        """The folders that the sandbox's user owns, if the guest is not root and so cannot make `/` writable."""

    class TemplateSettings(TypedDict):
        """The settings that the host sends to the template of a fork server."""

        preload: tuple[str, ...]
        """The modules to import for the Python that a fork may split off."""
        guest: GuestSettings
        """Those settings of the forks' guests that decide what these modules see while they are imported."""

    class ForkRequest(TypedDict):
        """What a fork of the template reads from its channel before it has a guest. It must hold nothing secret."""

        command_line: list[str]
        """What `/proc` shows as the guest's command line, by which other processes list the sandbox."""
        has_own_network: bool
        network_settings: dict[str, str]
        """The sysctl files to write in that network, as far as the system allows."""
        wants_python: bool
        """Whether to split off an interpreter for the sandbox's first Python task or session."""
        has_layer: bool
        """Whether the root must be an overlay with the template's `LAYER_FOLDER` as a lower layer."""
        root_size: int
        shared_memory_size: int
        cgroups: dict[str, str]
        """Where to mount the sandbox's cgroups, each with its v1 controllers, or with none for cgroup v2."""
        listed_cgroups: dict[str, str]
        """The same for cgroups that must be in the mount table, but not reachable."""
        cgroup_files: dict[str, str]
        """The text of the files that state the limits for which the sandbox has no cgroup, by path."""
