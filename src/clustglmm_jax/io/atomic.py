"""Atomic and durable replacement of a file's content."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_ACL_ATTRIBUTE = "system.posix_acl_access"


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to `path`, following symlinks. On any failure the old content remains."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:  # a rename would replace the device or pipe itself
                stream.writelines(chunks)
        else:
            _replace_file(Path(os.path.realpath(path)), chunks)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _replace_file(target: Path, chunks: Iterable[bytes]) -> None:
    try:
        status = target.stat()
    except FileNotFoundError:
        status = None
    if status and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    mode = 0o600 if status else 0o666
    temporary_path = target.with_name(f".saving-{secrets.token_hex(8)}")
    try:
        unnamed_descriptor = _open_unnamed_file(target.parent, mode)
        with open(
            temporary_path,
            "xb",
            opener=lambda name, flags: unnamed_descriptor or os.open(name, flags, mode),
        ) as stream:
            if status:
                _copy_permissions(target, status, stream.fileno())
            stream.writelines(chunks)
            stream.flush()
            os.fsync(stream.fileno())
            if unnamed_descriptor:
                # src_dir_fd selects linkat(2), which follows the /proc link; link(2) does not.
                os.link(
                    f"/proc/self/fd/{unnamed_descriptor}",
                    temporary_path,
                    src_dir_fd=unnamed_descriptor,
                )
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _open_unnamed_file(directory: Path, mode: int) -> int | None:
    """Open a file that is deleted if the process dies. Needs a local Linux file system."""
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def _copy_permissions(source: Path, status: os.stat_result, descriptor: int) -> None:
    """Copy the owner, group, ACL and mode. Where that fails, grant less access, never more."""
    if sys.platform == "win32":
        return
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):
        os.fchown(descriptor, -1, status.st_gid)
        os.fchown(descriptor, status.st_uid, -1)
    has_same_group = os.fstat(descriptor).st_gid == status.st_gid
    if sys.platform == "linux":
        with suppress(OSError):  # the ACL that the file inherited from its directory
            os.removexattr(descriptor, _ACL_ATTRIBUTE)
        with suppress(OSError):
            if has_same_group:
                os.setxattr(descriptor, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))
    if not has_same_group:
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # no more than other users have
    with suppress(OSError):  # FAT and SMB mounts have one fixed mode
        os.fchmod(descriptor, mode)


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
