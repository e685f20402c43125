"""Work on a workspace's files that must not depend on an image's programs, which may be missing or replaced.

Its source runs in a fork of the supervisor, so it imports nothing of ours. The first argument names the chore.
"""

import hashlib
import os
import shutil
import stat
import sys
import tarfile


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def write(folder: str) -> None:
    """Unpacks standard input, which the caller made."""
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        for entry in archive:
            path = os.path.join(folder, entry.name)
            os.makedirs(path if entry.isdir() else os.path.dirname(path), exist_ok=True)
            if not entry.isdir() and os.path.lexists(path):
                os.unlink(path)
            if entry.issym():
                os.symlink(entry.linkname, path)
                continue
            if content := archive.extractfile(entry):
                with open(path, "xb") as file:
                    shutil.copyfileobj(content, file)
            os.chmod(path, entry.mode)


def read(folder: str) -> None:
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for parent, folders, files in os.walk(folder):
            for path in (os.path.join(parent, name) for name in folders + files):
                status, entry = os.lstat(path), tarfile.TarInfo(os.path.relpath(path, folder))
                entry.mode = stat.S_IMODE(status.st_mode)
                if stat.S_ISDIR(status.st_mode):
                    entry.type = tarfile.DIRTYPE
                    archive.addfile(entry)
                elif stat.S_ISREG(status.st_mode):
                    entry.size = status.st_size
                    with open(path, "rb") as file:
                        archive.addfile(entry, file)


def head(path: str, size: str) -> None:
    if not os.path.isfile(path) or os.path.realpath(path) != os.path.abspath(path):
        sys.exit(3)
    with open(path, "rb") as file:
        sys.stdout.buffer.write(file.read(int(size)))


def clear(folder: str) -> None:
    path = ""
    for part in folder.strip("/").split("/"):
        path += f"/{part}"
        if os.path.lexists(path) and not _is_folder(path):
            os.unlink(path)
    if os.path.exists(path):
        shutil.rmtree(path)
    os.makedirs(path)


def digests(*paths: str) -> None:
    for path in filter(os.path.isfile, paths):
        with open(path, "rb") as file:
            print(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
