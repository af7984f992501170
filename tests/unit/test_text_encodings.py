"""A text file is read however an editor saved it, and a bad byte is named with its line."""

import codecs

import pytest

from hpslurm import InputError, load_job
from hpslurm.spec.text import read_text

TEXTS = ["", "a", "é", "ab", "abc", "a: 1\n", "\n\n", "é: ü\n", "#!/bin/bash\n", "a: 学習 😀\n", "学習: 1\n", "😀"]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_text(tmp_path / "file")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("marks", [1, 2])
def test_with_a_byte_order_mark(read, encoding, marks):
    assert [read(("\ufeff" * marks + text).encode(encoding)) for text in TEXTS] == TEXTS


def test_utf8_without_a_mark(read):
    assert [read(text.encode()) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_without_a_mark_if_it_begins_with_a_latin_character(read, encoding):
    texts = [text for text in [*TEXTS, "#学習\n"] if text < "\u0100"]
    assert [read(text.encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_every_line_ending_becomes_a_newline(read, encoding):
    assert read("a\r\nb\rc\n".encode(encoding)) == "a\nb\nc\n"


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\xff", "1: the byte 0xff is not valid in UTF-8"),
        ("a\nb\né\n".encode("latin-1"), "3: the byte 0xe9 is not valid in UTF-8"),
        (codecs.BOM_UTF8 + b"a\n\n\xe9 b", "3: the byte 0xe9 is not valid in UTF-8"),
        (codecs.BOM_UTF8[:2], "1: the byte 0xef is not valid in UTF-8"),
        (codecs.BOM_UTF16_LE + b"a\0\n\0b", "2: the byte 0x62 is not valid in UTF-16-LE"),
        (b"\0a\0\n\xdc\0\0b", "2: the byte 0xdc is not valid in UTF-16-BE"),
        (codecs.BOM_UTF32_LE + b"a\0\0", "1: the byte 0x61 is not valid in UTF-32-LE"),
    ],
)
def test_a_bad_byte_is_named_with_its_line(read, data, error):
    with pytest.raises(InputError, match=f"file:{error}. Save the file as UTF-8."):
        read(data)


@pytest.mark.parametrize("data", [bytes(1), bytes(64), bytes(65), b"\0\0\0\x18ftypmp42", b"a\0bc", b"\0command: a\n"])
def test_a_binary_file_is_no_job(tmp_path, data):
    (tmp_path / "job.yaml").write_bytes(data)
    with pytest.raises(InputError):
        load_job(tmp_path / "job.yaml")
