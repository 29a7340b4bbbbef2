import pytest

from hutch import InvalidError
from hutch.cli.env_file import read_env_file

CLEAN = "# note\nA=1\n\nB=two words\nC=é$HOME\nPASSED\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "export A = 1  \n  B=\"two words\" # why\nC='é$HOME'\nPASSED",
    ],
)
def test_files_as_people_save_them_mean_the_same(tmp_path, text):
    (tmp_path / "env").write_bytes(text.encode())
    assert read_env_file(tmp_path / "env") == {"A": "1", "B": "two words", "C": "é$HOME", "PASSED": None}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"A=1\n\nB='open\n", "line 3"), (b"A=1\nnot a line\n", "line 2"), ("A=1".encode("utf-16"), "UTF-8")],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, complaint):
    (tmp_path / "env").write_bytes(content)
    with pytest.raises(InvalidError, match=complaint):
        read_env_file(tmp_path / "env")
