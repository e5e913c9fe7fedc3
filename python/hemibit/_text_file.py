"""Reading the text files that users write: sample text, plans and device files."""

import codecs
from pathlib import Path
from typing import Final

MAX_BYTES: Final = 1 << 20

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS: Final = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "UTF-16"),
)
_ADVICE: Final = "save it as plain text in UTF-8"


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A file in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark, with any kind of line end."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise ValueError(f"{path} is over the limit of {max_bytes >> 20} MiB; pass a smaller file")

    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "UTF-8")
    if "\0" in data.decode(encoding, "replace"):
        raise ValueError(f"{path} is binary, or UTF-16 without a byte-order mark; {_ADVICE}")
    try:
        text = _clean(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{path} is not valid {encoding} at line {line}; {_ADVICE}") from error
    if not text:
        raise ValueError(f"{path} holds no text")
    return text


def _clean(text: str) -> str:
    """Drops what an editor adds unasked, which would otherwise change the perplexity."""
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").strip()
