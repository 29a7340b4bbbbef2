import subprocess

import pytest
from support import runtime
from support.daemon import HUTCH, eventually
from support.oci import link, tar, with_a_shell

from hutch import BuildError, Images, Sandbox

pytestmark = pytest.mark.slow
DOCKERFILE = r"""
ARG PARENT=absent
FROM $PARENT AS tools
ARG FLAVOUR=plain
RUN echo $FLAVOUR $(/bin/busybox dmesg | head -n 1) >/built && echo leftover >/leftover

FROM absent AS never

from ${PARENT}
LABEL ignored=yes
ENV GREETING="hello world" \
    # a comment in the middle
    PATH=/opt/bin:$PATH
WORKDIR /srv
COPY --chown=app src/ app/
COPY --chmod=700 *.txt ./notes/
COPY --from=tools /built .
COPY overlay /
ADD bundle.tar unpacked
COPY <<END /opt/bin/greet
echo $GREETING \$1
END
USER app
WORKDIR app
RUN <<END
id -u >owner
rm remove-me
END
RUN <<END
#!/bin/busybox sh
echo script >script
END
CMD ["ignored"]
"""


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def test_a_build_with_stages_files_and_settings(daemon, load, tmp_path):
    load(with_a_shell(tar(("usr/lib/kept", b""), link("lib", "usr/lib"))), "parent")
    files = {
        "src/main": "code",
        "src/remove-me": "",
        "src/deep/key.pem": "",
        "a.txt": "a",
        "b.txt": "b",
        "overlay/lib/added": "",
    }
    saved_on_windows = "\ufeff" + DOCKERFILE.replace("\n", "\r\n")
    ignore = "\ufeff**/*.pem\r\n*.txt\r\n!a.txt\r\n"
    context = write(
        tmp_path / "context",
        files | {"Dockerfile": saved_on_windows, ".dockerignore": ignore, "bundle.tar": tar(("in", b"x"))},
    )
    done = daemon.cli(
        "image",
        "build",
        context,
        "-t",
        "app",
        "--build-arg",
        "PARENT=parent",
        "--build-arg",
        "FLAVOUR",
        env={"FLAVOUR": "mint"},
    )
    assert (done.returncode, done.stdout) == (0, "app\n"), done.stderr
    assert "[2 4/15] WORKDIR /srv\n" in done.stderr
    sandbox = Sandbox.create(image="app")
    assert (
        sandbox.run("echo $PWD $GREETING $FLAVOUR; cat owner script; sh /opt/bin/greet you").stdout
        == "/srv/app hello world\n500\nscript\nhello world you\n"
    )
    assert sandbox.files.read("/srv/built").split()[::4][:2] == [
        b"mint",
        b"version" if runtime.MICROVM else b"gVisor...",
    ]
    listing = sandbox.run(
        "find /srv /usr/lib /leftover -type f | /bin/busybox xargs stat -c '%n %u:%g %a'", user="root"
    ).stdout
    assert sorted(listing.splitlines()) == [
        *(
            "/srv/app/main 500:600 644",
            "/srv/app/owner 500:600 644",
            "/srv/app/script 500:600 644",
            "/srv/built 0:0 644",
        ),
        *("/srv/notes/a.txt 0:0 700", "/srv/unpacked/in 0:0 755", "/usr/lib/added 0:0 644", "/usr/lib/kept 0:0 755"),
    ]


def test_a_build_follows_dockers_finer_rules(load, tmp_path):
    load(with_a_shell(tar(("etc/real", b"old"), link("etc/alias", "real"))), "parent")
    dockerfile = """
FROM parent AS one
ARG V=1.2
FROM one
COPY web/package.json /app/web/
COPY --chown=app . /app
COPY << END /etc/alias
new $V
END
USER app
RUN --mount=type=cache,target=/cache,uid=500 mkdir /app/web/dist /cache/made
"""
    files = {"BZh.txt": "", "web/package.json": "", ".env": "", "prod.Dockerfile": dockerfile}
    context = write(tmp_path / "context", files | {"prod.Dockerfile.dockerignore": ".env\nprod.*"})
    Images().build("child", context, file=context / "prod.Dockerfile")
    assert Sandbox.create(image="child").run("cat /etc/real; ls -A /app").stdout == "new 1.2\nBZh.txt\nweb\n"


def test_steps_are_cached_until_what_they_depend_on_changes(daemon, tmp_path):
    draw = "RUN head -c 8 /dev/urandom >{}\n".format
    context = write(
        tmp_path, {"Dockerfile": f"FROM base\n{draw('a')}COPY input .\n{draw('b')}ARG X\n{draw('c')}", "input": "1"}
    )

    def build(**options):
        Images().build("cached", context, **options)
        with Sandbox.create(image="cached") as sandbox:
            return [sandbox.files.read(name) for name in "abc"]

    def same(before, after):
        return [one == other for one, other in zip(before, after, strict=True)]

    first = build()
    write(context, {"unrelated": "", "input": "1"})
    daemon.restart()
    assert same(first, build()) == [True, True, True]
    assert same(first, build(args={"X": "1"})) == [True, True, False]
    write(context, {"input": "2"})
    assert same(first, build()) == [True, False, False]
    assert same(first, fresh := build(cache=False)) == [False, False, False]
    assert "build step" not in {each["kind"] for each in daemon.report("gc")}
    assert "build step" in {each["kind"] for each in daemon.report("gc", "--all")}
    assert same(fresh, build()) == [False, False, False]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("RUN echo why; exit 3", "line 2: the command ended with exit code 3"),
        ("USER nobody-here\nRUN true", "line 3: The sandbox has no user"),
        ("COPY ../../../../etc/passwd /stolen", "line 2: There is no '../../../../etc/passwd'"),
        ("COPY escape /stolen", "line 2: There is no 'escape'"),
        ("COPY --chown=absent file /", "line 2: The image's /etc/passwd has no 'absent'"),
        ("COPY file file /one", "line 2: With more than one source"),
        ("ADD http://127.0.0.1/file /", "line 2: Hutch does not download"),
        (
            "COPY --from=later file /\nFROM parent AS later\nCOPY --from=0 /x /",
            "line 2: --from can name only an earlier",
        ),
        ("COPY --chown=99999999999 file /", "line 2: '99999999999' is no possible owner"),
        ('RUN ["a\\u0000b"]', "line 2: command.*NUL"),
        ("ADD cut.tar /", "line 2: An archive is cut short"),
        ("RUN --mount=type=secret,id=a true", "line 2: Hutch does not support RUN --mount"),
    ],
)
def test_a_failed_build_names_its_line_and_keeps_the_old_image(load, tmp_path, steps, message):
    before, said = load(with_a_shell(), "parent"), []
    context = write(tmp_path / "context", {"file": "", "cut.tar": tar(("a", b""), ("b", b""))[:600]})
    (context / "escape").symlink_to("/etc/passwd")
    with pytest.raises(BuildError, match=message):
        Images().build("parent", context, dockerfile=f"FROM parent\n{steps}", progress=said.append)
    assert (Images().get("parent"), "why\n" in said) == (before, "why" in steps)


@pytest.mark.parametrize("victim", ["client", "daemon"])
def test_a_build_that_is_cut_short_leaves_nothing(daemon, load, tmp_path, victim):
    load(with_a_shell(), "parent")
    context = write(tmp_path / "context", {"Dockerfile": "FROM parent\nRUN echo started; /bin/busybox sleep 600"})
    with subprocess.Popen(
        [HUTCH, "image", "build", context, "-t", "never"], env=daemon.env, stderr=subprocess.PIPE
    ) as client:
        assert b"started\n" in client.stderr
        if victim == "daemon":
            daemon.kill()
        client.kill()
    daemon.start()
    daemon.assert_holds_only_its_pool()
    eventually(lambda: [image.name for image in Images().list()] == ["parent", "base"])
