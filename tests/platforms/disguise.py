"""Run Python code while Sandyard's own modules see only what another system's Python has.

Usage: disguise.py darwin|win32 CODE

The standard library and the dependencies still see Linux, so this finds a missing name, and no other difference.
"""

import builtins
import sys
from types import ModuleType

LINUX_ONLY = {
    "errno": "EREMOTEIO ENOMEDIUM EUCLEAN",
    "fcntl": "F_SETPIPE_SZ F_GETPIPE_SZ F_ADD_SEALS",
    "os": """O_PATH O_TMPFILE O_NOATIME O_DIRECT pipe2 splice copy_file_range memfd_create eventfd pidfd_open fdatasync
        posix_fadvise posix_fallocate sched_getaffinity sched_setaffinity getresuid setresuid setresgid getxattr
        listxattr setxattr removexattr waitid getrandom""",
    "resource": "prlimit",
    "select": "epoll POLLRDHUP",
    "signal": "pidfd_send_signal SIGRTMIN SIGPWR",
    "socket": "SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK TCP_KEEPIDLE TCP_QUICKACK TCP_USER_TIMEOUT",
}
UNIX_ONLY = {
    "os": """fork register_at_fork getuid geteuid getgid getegid setsid killpg uname sysconf chown fchown fchmod pread
        pwrite readv writev statvfs openpty mkfifo posix_spawn get_blocking set_blocking O_DIRECTORY O_NOFOLLOW
        O_NONBLOCK O_CLOEXEC O_NOCTTY WNOHANG""",
    "select": "poll POLLIN POLLOUT POLLHUP POLLERR PIPE_BUF",
    "signal": "SIGHUP SIGKILL SIGPIPE SIGQUIT SIGWINCH SIGCHLD SIGALRM SIGSTOP SIGUSR1 alarm pthread_sigmask",
    "socket": "AF_UNIX MSG_DONTWAIT",
}
UNIX_MODULES = {"fcntl", "grp", "pty", "pwd", "readline", "resource", "termios", "tty"}

system, code = sys.argv[1:]
is_windows = system == "win32"
REPLACED = {
    "sys": {"platform": system},
    "os": {"name": "nt", "supports_dir_fd": set()} if is_windows else {},
}


class Disguised(ModuleType):
    def __getattr__(self, name):
        module = self.__name__
        if name in LINUX_ONLY.get(module, "").split() or (is_windows and name in UNIX_ONLY.get(module, "").split()):
            raise AttributeError(f"{system} has no {module}.{name}")
        replaced = REPLACED.get(module, {})
        return replaced[name] if name in replaced else getattr(sys.modules[module], name)

    def __setattr__(self, name, value):
        setattr(sys.modules[self.__name__], name, value)


def disguising_import(name, globals=None, locals=None, fromlist=(), level=0, real_import=builtins.__import__):
    is_ours = level == 0 and (globals or {}).get("__name__", "").startswith("sandyard")
    if is_ours and is_windows and name in UNIX_MODULES:
        raise ModuleNotFoundError(f"{system} has no {name}", name=name)
    module = real_import(name, globals, locals, fromlist, level)
    return Disguised(name) if is_ours and name in {*LINUX_ONLY, *REPLACED} else module


builtins.__import__ = disguising_import
exec(code)
