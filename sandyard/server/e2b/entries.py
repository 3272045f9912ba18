"""Describes a sandbox's files in the form that envd gives them."""

import posixpath
import stat
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from sandyard.sandboxes.session.details import Details
from sandyard.server.e2b.messages import as_datetime

METADATA_PREFIX = "user.e2b."  # A file's metadata is kept in the extended attributes that start with this.

FileType = Literal["FILE_TYPE_UNSPECIFIED", "FILE_TYPE_FILE", "FILE_TYPE_DIRECTORY", "FILE_TYPE_SYMLINK"]

_TYPES: dict[int, FileType] = {
    stat.S_IFREG: "FILE_TYPE_FILE",
    stat.S_IFDIR: "FILE_TYPE_DIRECTORY",
    stat.S_IFLNK: "FILE_TYPE_SYMLINK",
}
# The SDKs reject a whole reply for one time outside the years 1 to 9999.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799


class EntryInfo(TypedDict):
    """A file, a folder or a link. A link has the type and the mode of its target, unless it is broken."""

    name: str
    type: FileType
    path: str
    size: int
    mode: int
    permissions: str
    owner: str
    group: str
    modifiedTime: str
    metadata: dict[str, str]
    symlinkTarget: NotRequired[str]


def entry_info(details: Details) -> EntryInfo:
    mode = details.target_mode or details.mode
    modified = as_datetime(min(max(details.modified, _EARLIEST), _LATEST))
    entry = EntryInfo(
        name=posixpath.basename(details.path) or "/",
        type=_TYPES.get(stat.S_IFMT(mode), "FILE_TYPE_UNSPECIFIED"),
        path=details.path,
        size=details.size,
        mode=mode & 0o777,
        permissions=stat.filemode(details.mode),
        owner=details.owner,
        group=details.group,
        modifiedTime=modified.isoformat().replace("+00:00", "Z"),
        metadata=details.attributes,
    )
    if details.target is not None:
        entry["symlinkTarget"] = details.target
    return entry
