import pytest
from support.memory import remember, start_keeper

from hutch import BuildError, Images, Pools, Sandbox

pytestmark = pytest.mark.slow
CHANGES = r"""
set -e
echo new >new; ln new linked; ln -s nowhere dangling; touch .wh.kept $'odd\xff\nname'; mkdir empty
touch -d '2001-02-03 04:05:06.123456789' new; chown 12:34 new; chmod 4751 new
head -c 3M /dev/urandom >random; truncate -s 200M sparse
echo more >>/etc/debian_version; chmod 600 /etc/issue; rm /usr/bin/less; rm -r /usr/share/doc/git
mv /usr/share/vim /opt/moved; rm -r /usr/share/perl5; mkdir /usr/share/perl5; touch /usr/share/perl5/only
rm /etc/motd; mkdir /etc/motd; rm -r /var/log; echo file >/var/log; echo temporary >/tmp/file
touch -d "1960-01-01 00:00:00" early; ln dangling same
mkdir many; cd many; seq 1000 | xargs touch
"""
DESCRIBE = r"""
cd /; names='bin etc opt usr var tmp home root workspace'
find $names -type d -printf '%p %m %U:%G\n' -o ! -name 'host*' -printf '%p %y %m %U:%G %s %T@ %l\n' | sort
md5sum workspace/{random,sparse,new} etc/debian_version usr/bin/git; stat -c %h workspace/{new,same}
"""


def test_the_files_come_back_exactly_and_the_processes_do_not(daemon):
    source = Sandbox.create(env={"SECRET": "value"})
    assert source.run(CHANGES).exit_code == 0
    keeper = start_keeper(source)
    remember(source, "kept")
    expected = source.run(DESCRIBE).stdout_bytes
    snapshot = source.snapshot("files", files_only=True)
    assert (snapshot.last_seen.size < 80 << 20, keeper.info().exit_code) == (True, None)
    copy = Sandbox.create(snapshot="files")
    assert copy.processes() == []
    assert copy.run(DESCRIBE).stdout_bytes.splitlines() == expected.splitlines()
    assert copy.run("echo $SECRET").stdout == "value\n"
    assert copy.snapshot(files_only=True).last_seen.size < 1 << 20

    remember(source, "later")
    source.restore(snapshot)
    assert (remember(source), source.run("echo $SECRET").stdout) == ((["kept"], None), "value\n")

    snapshot.save_as_image("saved")
    snapshot.delete()
    daemon.report("gc")
    Pools().set("saved", 1, wait=True)
    fresh = Sandbox.create(image="saved")
    assert fresh.run(DESCRIBE).stdout_bytes.splitlines() == expected.splitlines()
    assert (fresh.last_seen.warm, fresh.run("echo $SECRET").stdout) == (True, "\n")


def test_the_files_are_of_one_moment_though_they_keep_changing(sandbox):
    sandbox.run("mkdir a z; touch a/token; cd /tmp; seq 2000 | xargs touch")
    sandbox.start(
        ["python3", "-c", "import os\nwhile True: os.rename('a/token', 'z/token'); os.rename('z/token', 'a/token')"]
    )
    assert sandbox.snapshot(files_only=True).fork()[0].run("ls */token | wc -l").stdout == "1\n"


def test_files_that_could_not_be_started_from_are_refused_at_once(sandbox):
    sandbox.run("echo kept >file; mv /tmp /moved; ln -s tmp /tmp")
    assert sandbox.snapshot(files_only=True).fork()[0].files.read("file") == b"kept\n"
    sandbox.run(["mkdir", "-p", "d/" * 205])
    with pytest.raises(BuildError, match="too deep"):
        sandbox.snapshot(files_only=True)


def test_a_snapshot_of_memory_is_saved_as_an_image_too(daemon, sandbox):
    remember(sandbox, "kept")
    sandbox.snapshot("whole")
    assert daemon.cli("snapshot", "save", "whole", "acme/tools:1").stdout == "acme/tools:1\n"
    assert Images().get("acme/tools:1").source == "saved from snapshot whole"
    assert daemon.cli("run", "--image", "acme/tools:1", "cat", "values").stdout == "kept "
