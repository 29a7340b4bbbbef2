import pytest

from hutch import Sandbox, Volumes

pytestmark = [pytest.mark.slow, pytest.mark.microvm_only]
WORK = r"""
set -e; umask 022; mkdir -p w/d w/g; cd w; chmod 2775 g
echo one >a; ln a b; ln -s a c; mv b d/b; echo two >>d/b; mkfifo p; chmod 600 p; truncate -s 1M sparse
fallocate -l 8192 set-aside; touch -d 2001-02-03 a; touch -h -d 1969-01-01 c; mv -T d e; mv -n sparse a || true
(exec 3<>gone; rm gone; echo kept >&3; cat /proc/self/fd/3)
mkdir many; (cd many; seq -f 'a-rather-long-name-%g' 400 | xargs touch; ls | wc -l; rm -r ../many)
git init -q r; (cd r; seq 9999 >n; git add n; git -c user.name=a -c user.email=a@example.com commit -qm a; git fsck)
python3 -c "
import mmap, sqlite3
db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal'); db.execute('create table t(a)'); db.close()
with open('a', 'r+b') as file, mmap.mmap(file.fileno(), 0) as mapped: mapped[:3] = b'ONE'"
rm -rf r; rmdir e 2>&1 || true; cat c; date -r sparse >/dev/null; stat -c %y c
find . ! -type d -printf '%p %y %m %n %s %u:%g\n' | sort; stat -c %a g
"""
# Speaks to its own server directly, as only root can. Prints the error of each request.
HOSTILE = """
import socket, struct, subprocess
subprocess.run(["umount", "/data"], check=True)
server = socket.create_connection(("198.18.0.5", 2049), source_address=("", 9))
def ask(operation, node, body):
    server.sendall(struct.pack("=IIQQ16x", 40 + len(body), operation, 1, node) + body)
    print(-struct.unpack_from("=Ii", server.recv(1000))[1], end=" ")
for name in (b"..", b"../..", b"/etc", b"link/passwd", b"link"):
    ask(1, 1, name + b"\\0")
ask(3, 2, bytes(16))
ask(8, 1, struct.pack("=II8x", 0o60666, 0x800) + b"disk\\0")
ask(16, 1, b"short")
ask(999, 1, b"")
ask(6, 1, b"no target")
ask(3, 1, bytes(16))
"""


@pytest.fixture
def sandbox(daemon):
    Volumes().create("kept", "64M")
    return Sandbox.create(volumes={"/data": "kept"})


@pytest.mark.qemu_sample
def test_programs_cannot_tell_a_volume_from_the_disk(sandbox):
    on_disk, on_volume = (sandbox.run(WORK, cwd=directory, user="user") for directory in ("/tmp", "/data"))
    assert (on_volume.exit_code, on_volume.stderr) == (0, on_disk.stderr)
    assert on_volume.stdout == on_disk.stdout


def test_the_server_takes_nothing_from_a_user_and_nothing_outside_the_volume_from_root(sandbox):
    knock = "import socket; print(socket.socket().connect_ex(('198.18.0.5', 2049)))"
    assert sandbox.run(["python3", "-c", knock], user="user").stdout == "111\n"
    sandbox.run("ln -s /etc /data/link")
    assert sandbox.run(["python3", "-c", HOSTILE], timeout=60).stdout == "22 22 22 22 0 116 1 22 38 2 0 "
