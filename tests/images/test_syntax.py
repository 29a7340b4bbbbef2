import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hutch import BuildError, InvalidError
from hutch.cli.docker_logins import docker_logins
from hutch.images.dockerfile.parser import parse
from hutch.images.dockerfile.words import Words
from hutch.models.references import image_name
from hutch.sdk.build_context import Rules


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("docker.io/library/debian:latest", "debian"),
        ("index.docker.io/acme/app:1", "acme/app:1"),
        ("library/python:3.13", "python:3.13"),
        ("localhost/app:latest", "localhost/app"),
        ("[::1]:5000/a/b", "[::1]:5000/a/b"),
        (f"ghcr.io/a/b:1@sha256:{'0' * 64}", f"ghcr.io/a/b@sha256:{'0' * 64}"),
    ],
)
def test_an_image_has_one_name(written, name):
    assert image_name(written) == image_name(name) == name


@pytest.mark.parametrize("written", ["", "Debian", "-x", "a b", "oci:/etc", "dir:./x", "a//b", "@a", "a" * 300, "a\n"])
def test_what_is_no_images_name(written):
    with pytest.raises(InvalidError, match="not an image's name"):
        image_name(written)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (r"""$A "$A" '$A' \$A a\ b""", ["1 2", "1 2", "$A", "$A", "a b"]),
        ("${EMPTY:-x} ${EMPTY-x} ${UNSET-$A} ${A:+y z} ${EMPTY+y} ${EMPTY:+y}", ["x", "", "1 2", "y z", "y", ""]),
        (r""""a\"b\n" "it's" cost$ $UNSET.""", ['a"b\\n', "it's", "cost$", "."]),
    ],
)
def test_words(written, words):
    reader = Words("\\").with_variables({"A": "1 2", "EMPTY": ""})
    assert [reader.expand(word) for word in reader.split(written)] == words


def test_the_escape_directive_and_heredocs():
    (stage,) = parse(
        "# escape=`\nFROM a\nRUN one `  \n\n two \\\nRUN echo '<<no' && cat <<-'X' >f\n\t# kept\n\tX\n"
    ).stages
    assert [(each.line, each.text) for each in stage[1:2]] == [(3, "one  two \\")]
    assert [vars(heredoc) for heredoc in stage[2].heredocs] == [{"name": "X", "text": "# kept\n", "expands": False}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "no FROM"),
        ("RUN true", "line 1: only ARG"),
        ("FROM a\n\nCOPPY a b", "line 3: 'COPPY'.*Did you mean COPY"),
        ("FROM a\nCOPY --parents a b", "line 2: Hutch does not support COPY --parents"),
        ("FROM a\nRUN <<END\nnever closed", "line 2: no line closes"),
        ("FROM a\n".encode("utf-16-le").decode(), "not in UTF-8"),
    ],
)
def test_a_mistake_names_its_line(text, message):
    with pytest.raises(BuildError, match=message):
        parse(text)


@given(st.text("FROM RUN\n\\<'\"${}:-aE#", max_size=40))
def test_any_text_is_parsed_or_refused(text):
    try:
        for instruction in parse(f"FROM a\nRUN {text}").stages[0]:
            assert isinstance(Words("\\").expand(instruction.text), str)
    except BuildError as error:
        assert str(error)


def test_dockerignore():
    rules = Rules("# comment\n/build/\n*.md\n!README.md\n**/cache\ntemp?\nvendor\n!vendor/keep/*.go\n")
    ignored = ["build/a/b", "notes.md", "cache", "a/b/cache/file", "temp1", "vendor/keep/a.c"]
    kept = ["src/build", "docs/notes.md", "README.md", "temp12", "vendor/keep/a.go"]
    assert [name for name in ignored + kept if rules.ignore(name)] == ignored
    assert [rules.may_keep_below(name) for name in ("vendor", "vendor/keep", "build")] == [True, True, False]


def test_an_escaped_backslash_continues_nothing_and_a_shift_is_no_heredoc():
    (stage,) = parse("FROM a\nENV A=x\\\\\nRUN echo $(( 1 << n ))").stages
    assert [each.keyword for each in stage] == ["FROM", "ENV", "RUN"]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("piece", ['\\"', "'", "${", " ", "1", "<< ", "$(("])
def test_a_long_line_is_read_in_one_pass(piece):
    line = f"x{piece * (500_000 // len(piece))}."
    (stage,) = parse(f"#a={line}\nFROM a\nRUN {line}").stages
    assert Words("\\").split(stage[1].text)


def test_variables_cannot_expand_without_bound():
    words = Words("\\")
    with pytest.raises(BuildError, match="too long"):
        for _ in range(100):
            words.with_variables({"A": "x" * 100_000}).expand("$A")


def test_docker_hubs_login_is_not_its_refresh_token(tmp_path, monkeypatch):
    saved = {"": b"me:password", "access-token": b"me:access", "refresh-token": b"me:refresh"}
    auths = {
        f"https://index.docker.io/v1/{path}": {"auth": base64.b64encode(pair).decode()} for path, pair in saved.items()
    }
    (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    assert docker_logins(lambda registry: True) == {"docker.io": ("me", "password")}
