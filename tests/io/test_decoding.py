"""Encodings, and the size limit."""

import gzip
import io
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from bayestwin.io import decoding
from bayestwin.io.decoding import decode_text, read_bytes
from bayestwin.io.errors import InputError
from bayestwin.io.reader import read_table

ALPHABETS = ["✓✗", "ÅÄÖ", "éèç", "±°µ", "€£", "–—", "αβγ", "ДЖЯ", "東京都", "😀🙂", "ØÆß"]


def make_text(alphabet, rng):
    rows = [f"{rng.choice(list(alphabet))},{rng.integers(1000)}\n" for _ in range(rng.integers(1, 200))]
    return "g,y\n" + "".join(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_text_round_trips(encoding):
    rng = np.random.default_rng(0)
    for text in [make_text(alphabet, rng) for alphabet in ALPHABETS * 5]:
        assert decode_text(text.encode(encoding)).text == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_a_byte_order_mark_or_the_option(encoding):
    rng = np.random.default_rng(0)
    for text in [make_text(alphabet, rng) for alphabet in ALPHABETS]:
        assert decode_text(f"\ufeff{text}".encode(encoding)).text == text
        assert decode_text(text.encode(encoding), encoding).text == text
        with pytest.raises(ValueError, match="--encoding"):
            decode_text(text.encode(encoding))


def test_windows_1252_round_trips():
    rng = np.random.default_rng(0)
    for text in [make_text(alphabet, rng) for alphabet in ALPHABETS[1:6] * 10]:
        assert decode_text(text.encode("cp1252")) == (text, "cp1252")


@pytest.mark.parametrize("data", [b"x,y\n1\x002,3\n", b"x,y\n1\x002,34\n"])
@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_a_stray_zero_byte_is_rejected(data, encoding):
    with pytest.raises(ValueError, match="zero bytes"):
        decode_text(data, encoding)


def test_the_encoding_option_selects_any_other_encoding(cli):
    Path("t.csv").write_bytes("цена,y\n1,2\n2,5\n3,5\n4,9\n".encode("cp1251"))
    options = ["--y", "y", "--no-verify", "--json"]
    assert "Windows-1252" in cli("regress", "t.csv", *options).err
    assert cli("regress", "t.csv", *options, "--encoding", "cp1251").json["columns"] == ["цена"]
    assert cli("predict", "results/regress-t", "t.csv", "--encoding", "cp1251").status == 0
    assert cli("regress", "t.csv", *options, "--encoding", "utf-8").is_input_error("offset 0", "--encoding utf-8")
    assert cli("cluster", "t.csv", "--encoding", "zip").is_input_error("--encoding", "'zip'")


@pytest.mark.parametrize("name", ["t.gz", "-"])
def test_content_is_not_buffered_until_it_is_known_to_be_within_the_limit(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(decoding, "_BUFFER_BYTES", 2**20)
    content = b"1,2\n" * 2**23
    Path("t.gz").write_bytes(gzip.compress(content, compresslevel=1))

    def read_with_limit(max_megabytes):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        return read_bytes(Path(name), max_megabytes)

    assert read_with_limit(32) == content
    tracemalloc.start()
    with pytest.raises(ValueError, match="at most 31 MB"):
        read_with_limit(31)
    max_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max_bytes < 8 * 2**20


def test_a_workbook_is_limited_by_its_decompressed_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as archive:
        archive.writestr("xl/worksheets/sheet1.xml", "")
        archive.infolist()[0].file_size = 5 * 2**30
    with pytest.raises(InputError, match="at most 4,096 MB"):
        read_table(tmp_path / "t.xlsx")
