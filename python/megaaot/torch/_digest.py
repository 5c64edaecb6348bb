"""A short digest that is the same in every process, for keys and names."""

import hashlib


def digest(data: bytes | str) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.blake2b(raw, digest_size=8).hexdigest()
