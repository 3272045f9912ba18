"""The shell scripts that carry out a build's steps in its sandbox. They get a client's text only as arguments."""

from sandyard.server.e2b.start_command import LOGIN_SHELL

RUN = LOGIN_SHELL + 'in_login_shell "$1"'

_FOLDERS = """
set -e
own() { case $1 in *:*) owner=$1 ;; *) owner=$1:$(id -g -- "$1" 2> /dev/null || printf %s "$1") ;; esac; }
provide() {
    [ ! -d "$1/" ] || return 0
    provide "${1%/*}"
    mkdir -- "$1"
    chown -- "$owner" "$1"
}
"""

# The arguments are an absolute path, and the owner of the folders that have to be made.
WORKDIR = _FOLDERS + 'own "$2"; provide "$1"'

# The archive on standard input has what the source matched, by its path in the client's context. A pattern such as
# `a/*.txt` is not a path in it, so the folder above the pattern is copied.
COPY = (
    _FOLDERS
    + """
source=$1 target=$2 mode=$4 is_gzip=$5 is_into_folder=$6
own "$3"
place() {
    if [ -d "$1" ] && [ ! -L "$1" ] && [ -d "$2/" ]; then
        for entry in "$1"/* "$1"/.[!.]* "$1"/..?*; do
            if [ -e "$entry" ] || [ -L "$entry" ]; then place "$entry" "$2/${entry##*/}"; fi
        done
    else
        rm -f -- "$2"
        mv -- "$1" "$2"
    fi
}
staging=$(mktemp -d /.sandyard-copy-XXXXXX)
trap 'rm -rf "$staging"' EXIT
tar -x -o -p ${is_gzip:+-z} -f - -C "$staging"
from=$staging$source
until [ -e "$from" ] || [ -L "$from" ]; do from=${from%/*}; done
chown -hR -- "$owner" "$from"
[ -z "$mode" ] || find "$from" ! -type l -exec chmod -- "$mode" {} +
if [ -d "$from" ] && [ ! -L "$from" ]; then
    provide "$target"
else
    if [ -n "$is_into_folder" ] || [ -d "$target" ]; then target=$target/${from##*/}; fi
    provide "${target%/*}"
fi
place "$from" "$target"
"""
)

# The argument is a name or a uid. The user is added if there is none, and the script prints its name and its home.
USER = """
set -e
find_user() {
    while IFS=: read -r name _ uid _ _ home _; do
        if [ "$1" = "$name" ] || [ "$1" = "$uid" ]; then return; fi
    done < /etc/passwd
    return 1
}
if ! find_user "$1"; then
    case $1 in *[!0-9]*) name=$1 uid= ;; *) name=user$1 uid=$1 ;; esac
    if command -v useradd > /dev/null; then add='useradd -m'; else add='adduser -D'; fi
    $add ${uid:+-u "$uid"} -- "$name" >&2
    find_user "$1"
fi
[ -d "$home" ] || home=/
printf '%s:%s' "$name" "$home"
"""

# The SDKs run every command in a login shell, and /etc/profile replaces its PATH in most images.
KEEP_PATH = r"""
[ ! -d /etc/profile.d ] || printf 'export PATH=%s:"$PATH"\n' "$1" > /etc/profile.d/01-template-path.sh
"""
