"""gzip compression with ISA-L, which is faster than zlib."""

from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from isal import isal_zlib

_GZIP_WINDOW_BITS = 16 + isal_zlib.MAX_WBITS


class _GzipWriter:
    """An unbuffered writer. A `GzipFile` whose flush fails on a full disk prints a traceback when it is collected."""

    def __init__(self, file: BinaryIO) -> None:
        # The header holds no name and no time, so the same image gives the same bytes.
        self._file, self._compressor = file, isal_zlib.compressobj(1, wbits=_GZIP_WINDOW_BITS)

    def write(self, data: Buffer) -> None:
        self._file.write(self._compressor.compress(data))

    def close(self) -> None:
        self._file.write(self._compressor.flush())


@contextmanager
def open_output_stream(path: Path, compress: bool, header: bytes = b"") -> Iterator[Any]:
    """Create a binary file with an uncompressed header and an optionally compressed body.

    Args:
        path: the output file.
        compress: whether to gzip the body.
        header: the bytes that start the file.

    Yields:
        An object with a `write` method for the body.
    """
    with path.open("wb") as file:
        file.write(header)
        stream = _GzipWriter(file) if compress else file
        yield stream
        stream.close()
