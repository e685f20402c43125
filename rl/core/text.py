"""Opening text files however an editor saved them."""

import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from rl.core.errors import UserError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Every kind of line ending reads as "\\n". A name ending in .gz is decompressed."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}).\nCopy or compress it again.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text ({error}).\nSave it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.\nCorrect the path.") from error


def read_text(path: str | Path) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, with any line endings."""
    with open_text(Path(path)) as file:
        return file.read()
