"""A file's content as somebody who looks for secrets in it would see it."""

import gzip
import zipfile
import zlib

_BACKUP_HEAD = b"stoker-backup 1\n"


def unpacked(file):
    content = file.read_bytes()
    if content.startswith(_BACKUP_HEAD):
        return gzip.decompress(content.removeprefix(_BACKUP_HEAD))
    if not zipfile.is_zipfile(file):
        return content
    with zipfile.ZipFile(file) as bundle:
        parts = {name: bundle.read(name) for name in bundle.namelist()}
    return b"".join(zlib.decompress(data) if name.startswith("frames/") else data for name, data in parts.items())
