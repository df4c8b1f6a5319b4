"""Reads the text files that users and other tools write."""

from __future__ import annotations

import json
from pathlib import Path


def read_text(path: Path) -> str:
    """The file's text, from UTF-8, UTF-16 or UTF-32. Raises OSError or UnicodeError."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
