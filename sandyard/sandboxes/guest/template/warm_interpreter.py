"""Lets a fork of the template stand in for a new Python interpreter, with the `preload` modules already imported.

The fork splits off before the guest has read anything or chosen its seccomp password. It then waits, under a filter of
its own, until `commands/spare_python.py` gives it a program to run.
"""

from __future__ import annotations

import atexit
import builtins
import ctypes
import fcntl
import marshal
import os
import resource
import struct
import sys

from sandyard.sandboxes.guest.commands.spare_python import GUEST_THREADS, MAX_PROGRAM, SparePython, startup_variables
from sandyard.sandboxes.guest.commands.spawn import RESET_SIGNALS
from sandyard.sandboxes.guest.system import kernel, variables
from sandyard.sandboxes.guest.system.root_setup import DEFAULT_HOME
from sandyard.sandboxes.guest.template import isolation
from sandyard.sandboxes.guest.template.command_line import replace_command_line
from sandyard.sandboxes.shared.fast_imports import signal, socket
from sandyard.sandboxes.shared.posix_paths import is_within

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandyard.sandboxes.shared.protocol import TemplateSettings

_LAST_PID = "/proc/sys/kernel/ns_last_pid"


class WarmInterpreter:
    """Imports `preload` in the template, and remembers which modules and variables are not the guest's."""

    def __init__(self, settings: TemplateSettings) -> None:
        self._startup = startup_variables({**os.environ, "HOME": DEFAULT_HOME})
        self._filter = kernel.filter_for_commands(GUEST_THREADS)
        self._variables_of_modules: dict[str, str] = {}
        self._is_running_program = False
        atexit.register(self._skip_teardown)  # The first handler to be registered runs last.
        for number in set(RESET_SIGNALS) - {signal.SIGPIPE, signal.SIGXFSZ}:
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)

        importer, at_start = sys.meta_path.pop(0), vars(sys.modules["__main__"])["modules_at_start"]
        at_start.discard("linecache")  # From Python 3.13, `-c` imports it, but a script does not.
        of_guest = {name: sys.modules.pop(name) for name in set(sys.modules) - at_start}
        if settings["preload"]:
            self._preload(settings)
        self._modules, self._path = dict(sys.modules), sys.path[:]
        sys.modules.update(of_guest)
        sys.meta_path.insert(0, importer)
        # The guest needs only the standard library, and must import nothing that a command could have written.
        sys.path[:] = [folder for folder in sys.path if is_within(folder, os.path.dirname(os.__file__))]

    def _preload(self, settings: TemplateSettings) -> None:
        """Import the modules as a command would. Exit if the forks could not safely share the result."""
        own, descriptors = dict(os.environ), os.listdir("/proc/self/fd")
        given = variables.for_sandbox(settings["guest"], "sandbox", DEFAULT_HOME, f"{DEFAULT_HOME}/.local/bin")
        if startup_variables(given) != self._startup:
            sys.exit("the `env` setting changes how Python starts")
        if any(_can_reach(mount, settings["guest"]["env"]) for mount in settings["guest"]["mounts"]):
            sys.exit("a module could read a file that a sandbox wrote")
        for folder in (DEFAULT_HOME, "/tmp"):
            os.makedirs(folder, exist_ok=True)
        os.environ.update(given)
        stdio = os.dup(0), os.dup(1)
        with open(os.devnull, "r+b") as nothing:  # A module must not read the host's requests, or print among replies.
            os.dup2(nothing.fileno(), 0)
            os.dup2(nothing.fileno(), 1)
        for name in settings["preload"]:
            __import__(name)
        for number, fd in enumerate(stdio):
            os.dup2(fd, number)
            os.close(fd)
        self._variables_of_modules = dict(os.environ.items() - given.items())
        os.environ.clear()
        os.environ.update(own)
        with open("/proc/self/maps", "rb") as maps:
            shares_memory = any(line.split()[1].endswith((b"w-s", b"wxs")) for line in maps)
        has_threads = "threading" in sys.modules and sys.modules["threading"].active_count() > 1
        if shares_memory or has_threads or os.listdir("/proc/self/fd") != descriptors:
            sys.exit("a module holds shared memory, a thread or an open file")

    def split_off(self) -> SparePython | None:
        """Fork. Return `None` in the child, and the guest's handle on it in the parent."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # The filters protect a range of ids, so keep the child's id clear of those that the guest's threads will get.
        isolation.write(_LAST_PID, str(GUEST_THREADS[-1]))
        kernel.forbid_tracing()  # No command may take over the child before it has its filter.
        pid = os.fork()
        if pid == 0:
            ours.close()
            self._socket = theirs
            return None
        kernel.allow_tracing()
        isolation.write(_LAST_PID, "1")
        theirs.close()
        return SparePython(pid, ours, self._startup)

    def run_program(self) -> None:
        """Wait for a program and run it. The interpreter then exits as it would after any script."""
        try:
            arguments = self._wait_for_program()
        except BaseException:
            os._exit(1)
        main = sys.modules["__main__"] = type(sys)("__main__")
        vars(main)["__builtins__"] = builtins
        try:
            exec(_code_of(arguments, vars(main)), vars(main))
        except SystemExit:
            raise
        except BaseException as error:
            trace = error.__traceback__
            while trace and trace.tb_frame.f_globals is globals():
                trace = trace.tb_next
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)

    def _wait_for_program(self) -> list[str]:
        """Take the place of a process that the guest has just started, and return Python's arguments."""
        with open(os.devnull, "r+b") as nothing:
            for number in range(3):
                os.dup2(nothing.fileno(), number)
        os.setsid()
        isolation.drop_capabilities()
        kernel.load_filter(self._filter, 0)
        self._forget_guest()
        _seed_random_generators()

        message, rights, _, _ = self._socket.recvmsg(MAX_PROGRAM, socket.CMSG_SPACE(16))
        self._socket.close()
        command, environment, folder, cores, rlimits = marshal.loads(message)
        received = [fd for (fd,) in struct.iter_unpack("i", rights[0][2])]
        moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, 10) for fd in received]
        for fd in received:
            os.close(fd)
        for number, fd in enumerate(moved):
            os.dup2(fd, number)
            os.close(fd)
        os.chdir(folder)
        os.sched_setaffinity(0, cores)
        for which, values in rlimits.items():
            resource.setrlimit(which, values)
        os.environ.clear()
        os.environ.update({**self._variables_of_modules, **environment})
        _find_user_site()
        replace_command_line(command)
        kernel.allow_tracing()
        isolation.write("/proc/self/oom_score_adj", "1000")  # as `processes.offer_to_oom_killer` does for a command
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = command
        return list(command[2:] if command[1] == "-u" else command[1:])  # PYTHONUNBUFFERED is set in any case.

    def _forget_guest(self) -> None:
        self._kept = dict(sys.modules)
        for name in self._kept.keys() - self._modules.keys():
            del sys.modules[name]
        sys.modules.update(self._modules)  # The guest has its own copy of some.
        del sys.meta_path[0]
        sys.path[:] = self._path
        self._is_running_program = True

    def _skip_teardown(self) -> None:
        """Keep Python from freeing the template's modules at exit, which would copy and then free most of its memory.

        The program's own objects are finalised as usual.
        """
        if self._is_running_program:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            for name in self._modules.keys() - {"__main__", "builtins", "sys", "io", "_io", "threading"}:
                sys.modules.pop(name, None)


def _can_reach(mount: str, env: dict[str, str]) -> bool:
    """Return whether a module might look for its settings or its cache in a mount."""
    is_usual_place = any(is_within(folder, mount) or is_within(mount, folder) for folder in (DEFAULT_HOME, "/tmp"))
    return is_usual_place or any(mount.strip("/") in value for value in env.values())


def _code_of(arguments: list[str], main: dict[str, Any]) -> Any:
    """Compile the program that Python's arguments name, and set up `sys` and `__main__` for it."""
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path.insert(0, "")
        return compile(arguments[1], "<string>", "exec", dont_inherit=True)
    sys.argv, path = arguments, os.path.abspath(arguments[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.update(__file__=path, __cached__=None, __annotations__={})
    with open(path, "rb") as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _seed_random_generators() -> None:
    """Seed the global generators that a fork would share. `random` does this itself."""
    for name in ("numpy.random", "torch"):
        if name in sys.modules:
            sys.modules[name].seed()
    if "multiprocessing" in sys.modules:
        sys.modules["multiprocessing"].current_process().authkey = os.urandom(32)


def _find_user_site() -> None:
    """Make `site` look for the user's packages in the real home folder, which the template did not have."""
    site: Any = sys.modules["site"]
    site.USER_BASE = site.USER_SITE = None
    site.getusersitepackages()
