"""Checks of a file's bytes that run before HDF5, which can hang on damaged input, parses them.

A saved file is an HDF5 image followed by a trailer: a marker and the SHA-256 of the image. HDF5
ignores bytes beyond the end address in its superblock, so other readers open the file as usual.
"""

import hashlib
import mmap
import os
import struct
from typing import BinaryIO

_MARKER = b"clustglmm_jax sha256:"
_TRAILER_SIZE = len(_MARKER) + hashlib.sha256().digest_size
_READ_SIZE = 2**20

# From the HDF5 file format specification, with 8-byte addresses and lengths.
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_END_ADDRESS_OFFSETS = {0: 40, 1: 44, 2: 28, 3: 28}  # by superblock version
_HEAP_SIGNATURE = b"GCOL\x01\0\0\0"
_HEAP_HEADER = struct.Struct("<8xQ")  # the collection's size
_HEAP_OBJECT_HEADER = struct.Struct("<H6xQ")  # the object's index and size


def compute_trailer(image: bytes) -> bytes:
    return _MARKER + hashlib.sha256(image).digest()


def verify_file(stream: BinaryIO) -> bool:
    """Raise ValueError if the file is damaged, and return whether it has a checksum."""
    image_size = max(stream.seek(0, os.SEEK_END) - _TRAILER_SIZE, 0)
    stream.seek(image_size)
    trailer = stream.read()
    if not trailer.startswith(_MARKER):
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            _verify_end_address(content)
            _verify_global_heaps(content)
        return False

    digest = hashlib.sha256()
    stream.seek(0)
    for start in range(0, image_size, _READ_SIZE):
        digest.update(stream.read(min(_READ_SIZE, image_size - start)))
    if trailer != _MARKER + digest.digest():
        raise ValueError("The checksum does not match the content.")
    return True


def _verify_end_address(content: mmap.mmap) -> None:
    """A file whose trailer is damaged is longer than its image; a truncated one is shorter."""
    if content[:8] != _HDF5_SIGNATURE:
        raise ValueError("The HDF5 signature is missing.")
    offset = _END_ADDRESS_OFFSETS[content[8]]
    end_address = int.from_bytes(content[offset : offset + 8], "little")
    if end_address != len(content):
        raise ValueError(f"The file has {len(content)} bytes, and its header says {end_address}.")


def _verify_global_heaps(content: mmap.mmap) -> None:
    """Check that the objects of each global heap collection fill it exactly.

    HDF5 has its own checksums for the other metadata of a format-1 file. It reads these heaps,
    which hold the strings, unchecked, and loops forever on free space of size 0.
    """
    end = 0
    while (start := content.find(_HEAP_SIGNATURE, end)) >= 0:
        (heap_size,) = _HEAP_HEADER.unpack_from(content, start)
        offset, end = start + _HEAP_HEADER.size, start + heap_size
        while offset + _HEAP_OBJECT_HEADER.size <= end <= len(content):
            index, size = _HEAP_OBJECT_HEADER.unpack_from(content, offset)
            if index == 0:  # free space, which comes last and counts its own header
                offset += size
                break
            offset += _HEAP_OBJECT_HEADER.size + -(-size // 8) * 8
        if not 0 <= end - offset < _HEAP_OBJECT_HEADER.size:
            raise ValueError(f"The global heap at byte {start} is damaged.")
