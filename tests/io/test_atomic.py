"""A file is replaced atomically, keeps its permissions, and leaves no temporary copy."""

import errno
import os
import stat
import struct
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

from clustglmm_jax.io import atomic, container
from clustglmm_jax.io.atomic import write_atomically

pytestmark = [
    pytest.mark.quick,
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes and signals"),
]

# Loading the module by its path avoids the seconds that importing the package takes.
KILLED_WRITE_SCRIPT = """
import os, pathlib, runpy, signal, sys
module_path, path = sys.argv[1:]
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path(module_path)["write_atomically"](pathlib.Path(path), [b"new"])
"""


@pytest.fixture(params=[True, False], ids=["unnamed", "named"])
def has_unnamed_files(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(atomic, "_open_unnamed_file", lambda *_: None)
    return request.param


@pytest.fixture
def path(tmp_path, has_unnamed_files):
    (tmp_path / "fit.nc").write_bytes(b"old")
    return tmp_path / "fit.nc"


def get_mode(file):
    return stat.S_IMODE(os.stat(file).st_mode)


def test_full_disk_raises_and_keeps_the_old_file(path):
    import resource

    groups = {"draws": xr.Dataset({"x": ("draw", np.arange(1e7 // 8))})}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 * 10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=r"fit\.nc") as caught:
            container.write_file(path, "kind", {}, groups)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_mode_is_set_before_any_data_are_written(path, mode, monkeypatch):
    def generate_chunks():
        assert get_mode(descriptors[0]) == mode
        yield b"new"

    def record_chmod(descriptor, new_mode):
        assert get_mode(descriptor) == 0o600
        descriptors.append(descriptor)
        fchmod(descriptor, new_mode)

    descriptors, fchmod = [], os.fchmod
    monkeypatch.setattr(os, "fchmod", record_chmod)
    path.chmod(mode)
    write_atomically(path, generate_chunks())
    assert (get_mode(path), path.read_bytes()) == (mode, b"new")


def test_new_file_follows_the_umask(path):
    write_atomically(path.with_name("new.nc"), [b"new"])
    assert get_mode(path.with_name("new.nc")) == get_mode(path)


def test_group_is_kept_or_loses_its_access(path, monkeypatch):
    def deny_chown(*_):
        raise PermissionError

    if os.geteuid():
        pytest.skip("only root can assign any group")
    os.chown(path, 1234, 5678)
    path.chmod(0o664)
    write_atomically(path, [b"new"])
    assert (path.stat().st_uid, path.stat().st_gid, get_mode(path)) == (1234, 5678, 0o664)
    monkeypatch.setattr(os, "fchown", deny_chown)
    write_atomically(path, [b"new"])
    assert get_mode(path) == 0o644


@pytest.mark.skipif(sys.platform != "linux", reason="sets a Linux ACL")
def test_acl_comes_from_the_old_file_and_not_from_the_directory(path):
    # (tag, permissions, id) of the owner, one user, the group, the mask and others
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path.parent, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("the file system has no ACLs")
    write_atomically(path, [b"new"])
    assert "system.posix_acl_access" not in os.listxattr(path)
    os.setxattr(path, "system.posix_acl_access", acl)
    write_atomically(path, [b"new"])
    assert os.getxattr(path, "system.posix_acl_access") == acl


def test_read_only_file_is_not_replaced(path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    with pytest.raises(PermissionError, match=r"fit\.nc"):
        write_atomically(path, [b"new"])
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("target_name", ["fit.nc", "absent.nc"])
def test_symlink_is_written_through(path, target_name):
    (link := path.with_name("link.nc")).symlink_to(target_name)
    write_atomically(link, [b"new"])
    assert link.is_symlink()
    assert path.with_name(target_name).read_bytes() == b"new"


def test_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, [b"new"])
        assert reader.read() == b"new"


def test_file_is_synced_before_the_rename_and_its_directory_after(path, monkeypatch):
    def record_sync(descriptor):
        status = os.fstat(descriptor)
        events.append(
            ("directory" if stat.S_ISDIR(status.st_mode) else status.st_size, read_content())
        )

    events, read_content = [], path.read_bytes
    monkeypatch.setattr(os, "fsync", record_sync)
    write_atomically(path, [b"newer"])
    assert events == [(5, b"old"), ("directory", b"newer")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has unnamed files")
def test_killed_write_leaves_no_copy(tmp_path):
    (path := tmp_path / "fit.nc").write_bytes(b"old")
    command = [sys.executable, "-c", KILLED_WRITE_SCRIPT, atomic.__file__, path]
    assert subprocess.run(command, timeout=60).returncode == -9
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
