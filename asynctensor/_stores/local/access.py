"""Give a new file the owner, group, mode and ACL of the one that it replaces, and nobody more rights than before."""

import errno
import os
import stat
from collections.abc import Callable
from typing import TypeVar

from asynctensor._stores import syscalls

T = TypeVar("T")

_ACL = "system.posix_acl_access"
_ACL_GROUP, _ACL_HEADER_BYTES, _ACL_ENTRY_BYTES = 4, 4, 8  # an entry is a tag, its rights and an id
# A filesystem may lack owners, modes or ACLs. EINVAL is also for an id that a container does not map.
_REFUSALS = (*syscalls.UNSUPPORTED, errno.EPERM, errno.EACCES, errno.ENODATA)


def inherit_access(descriptor: int, path: str) -> None:
    """Each as far as it is allowed. Only root may give a file away, but a member of its group may keep that."""
    old = os.stat(path)
    mode = stat.S_IMODE(old.st_mode)
    _if_allowed(os.fchown, descriptor, -1, old.st_gid)
    # Another group's members had only the rights of everyone.
    group_rights = 0o7 if os.fstat(descriptor).st_gid == old.st_gid else mode & 0o7
    acl = bytearray()
    if hasattr(os, "getxattr"):
        acl += _if_allowed(os.getxattr, path, _ACL) or b""
        _if_allowed(os.removexattr, descriptor, _ACL)  # the folder's default, which the old file may have dropped
    for entry in range(_ACL_HEADER_BYTES, len(acl), _ACL_ENTRY_BYTES):
        if acl[entry] == _ACL_GROUP:  # the mode's group bits are then only a mask
            group_rights = acl[entry + 2] = acl[entry + 2] & group_rights
    mode &= ~0o070 | group_rights << 3
    _if_allowed(os.fchown, descriptor, old.st_uid, -1)
    _if_allowed(os.fchmod, descriptor, mode)
    if acl:
        _if_allowed(os.setxattr, descriptor, _ACL, acl)


def _if_allowed(call: Callable[..., T], *arguments: object) -> T | None:
    try:
        return call(*arguments)
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
    return None
