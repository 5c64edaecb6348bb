"""The encoding of base/codec.h."""

import struct


def encode(*values: int | str | bytes) -> bytes:
    fields = [
        value.encode(errors="surrogateescape") if isinstance(value, str) else value
        for value in values
    ]
    return b"".join(
        struct.pack("<I", field)
        if isinstance(field, int)
        else struct.pack("<I", len(field)) + field
        for field in fields
    )
