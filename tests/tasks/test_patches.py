import os
import shutil
import stat
import subprocess

import pytest
from support.forge import commit, git
from support.tasks import events, outcome, output, run, submit

from hutch import InvalidError, Task

pytestmark = pytest.mark.slow

FILES = {
    ".gitignore": "ignored/\n*.log\n",
    ".gitattributes": "*.bat text eol=crlf\n",
    "run.bat": "one\r\ntwo\r\n",
    "tracked.log": "tracked though ignored\n",
    "binary": bytes(range(256)),
    "directory/file": "in a directory\n",
    **{name: f"{name}\n" for name in ("edited", "deleted", "script", "moved", "to-link", "to-directory")},
}
CHANGES = r"""
echo more >>edited; echo more >>tracked.log; echo more >>uncommitted; printf 'three\r\n' >>run.bat
rm deleted; chmod +x script; mv moved 'a "new" name'; printf '\0\1' >>binary; : >empty
printf x >"$(printf 'caf\xe9\nx')"
rm to-link; ln -s /etc/passwd to-link; rm to-directory; mkdir to-directory; echo x >to-directory/x; rm -r directory
echo now a file >directory; echo more >>module/inner; git init -q nested; echo x >nested/file
"""
DONE_TO_GIT = {
    "commits": "git add -A . 2>/dev/null; git commit -qm done; git checkout -qb other",
    "removes": "rm -rf .git module/.git",
    "subverts": "echo '*' >.git/info/exclude; git config core.fsmonitor false; git config core.worktree /tmp",
}


def tree(root):
    found = {}
    for directory, names, files in os.walk(root):
        names[:] = [name for name in names if name != ".git"]
        for path in (os.path.join(directory, name) for name in files if name != ".git"):
            mode = os.lstat(path).st_mode
            with open(os.devnull if stat.S_ISLNK(mode) else path, "rb") as file:
                found[os.path.relpath(path, root)] = (
                    os.readlink(path) if stat.S_ISLNK(mode) else (file.read(), mode & 0o100)
                )
    return found


def changed(task):
    return [line.split(b" b/")[-1].decode() for line in task.artifact().splitlines() if line.startswith(b"diff --git")]


@pytest.fixture
def repository(tmp_path):
    commit(tmp_path / "module", {"inner": "inner\n"})
    commit(root := tmp_path / "repository", FILES)
    git(root, "submodule", "add", "-q", "../module")
    git(root, "commit", "-qm", "module")
    (root / "uncommitted").write_text("mine\n")
    (root / "edited").write_text("edited, and not committed\n")
    return root


@pytest.mark.parametrize("then", DONE_TO_GIT.values(), ids=DONE_TO_GIT)
def test_the_patch_takes_the_users_checkout_to_the_agents_tree(daemon, repository, tmp_path, then):
    noise = "mkdir -p ignored; echo x >ignored/x; echo x >new.log; mkfifo pipe"
    task = run(
        f"{CHANGES}\n{noise}; {then}", repository={"url": repository}, setup="echo x >from-setup", verify="touch after"
    )
    assert outcome(task) == ("completed", None)
    shutil.copytree(repository, expected := tmp_path / "expected", symlinks=True)
    subprocess.run(["bash", "-ec", CHANGES], cwd=expected, check=True)
    git(repository, "apply", input=task.artifact())
    assert tree(repository) == tree(expected)


def test_what_setup_left_is_not_the_agents_for_being_unignored(daemon, repository):
    setup = "mkdir ignored; echo x >ignored/old; echo x >ignored/touched; echo setup >>script"
    task = run("rm .gitignore; echo y >>ignored/touched", repository={"url": repository}, setup=setup)
    assert changed(task) == [".gitignore", "ignored/touched"]


def test_the_patch_has_what_git_tracks_in_ignored_places_and_fits_a_checkout_without_setup(daemon, repository):
    git(repository, "submodule", "add", "-q", "-f", "../module", "ignored/module")
    commit(repository, {"ignored/built": "built\n"})
    (repository.parent / "personal").write_text("*.pyc\n")
    git(repository, "config", "core.excludesFile", repository.parent / "personal")
    command = """
        git mv ignored/built ignored/renamed; echo x >forced.log; git add -f forced.log; touch a.pyc touched-lock
        echo more >>ignored/module/inner; echo x >ignored/module/new.log; echo more >>lock; rm temporary
    """
    task = run(command, repository={"url": repository}, setup="echo setup | tee lock touched-lock temporary")
    names = ["built", "module/inner", "module/new.log", "renamed"]
    assert changed(task) == ["forced.log", *(f"ignored/{name}" for name in names), "lock"]
    git(repository, "apply", input=task.artifact())
    assert (repository / "lock").read_text() == "setup\nmore\n"


def test_what_is_uploaded_of_a_local_repository(daemon, repository):
    first = git(repository, "rev-parse", "HEAD~")
    git(repository, "branch", "1.10", first)
    git(repository, "config", "remote.origin.url", "https://me:password@example.com/r")
    (repository / "secret.log").write_text("ignored")
    (repository / "deleted").unlink()
    look = "git status -sb; git rev-list --count HEAD; grep -c password .git/config; ls secret.log module/inner"
    tasks = [
        submit(look, repository={"url": repository} | more) for more in ({}, {"branch": "1.10"}, {"commit": first[:8]})
    ]
    assert [task.wait() and output(task) for task in tasks] == [
        "## main\n D deleted\n M edited\n?? uncommitted\n1\n0\nmodule/inner\n",
        "## 1.10\n1\n0\n",
        "## HEAD (no branch)\n1\n0\n",
    ]
    for wrong, message in (({"branch": "absent"}, "no branch"), ({"url": repository / "directory"}, "inside the repo")):
        with pytest.raises(InvalidError, match=message):
            submit("true", repository={"url": repository} | wrong)


def test_a_plain_directory_and_a_chain_of_tasks(daemon, tmp_path):
    (tmp_path / "count").write_text("0\n")
    tasks = [submit("echo 1 >>count", repository={"url": tmp_path})]
    for number in (2, 3):
        tasks.append(submit(f"echo {number} >>count; cat count", repository={"from_task": tasks[-1].id}))
    assert (outcome(tasks[-1]), output(tasks[-1])) == (("completed", None), "0\n1\n2\n3\n")
    for task in tasks:
        git(tmp_path, "apply", input=task.artifact())
    assert (tmp_path / "count").read_text() == "0\n1\n2\n3\n"


def test_verifys_files_are_out_of_the_agents_reach(daemon, repository):
    (repository / "hidden").mkdir()
    (repository / "hidden/test").write_text("echo real\n")
    (repository / "task.yaml").write_text(
        """
        repository: {url: .}
        agent:
          kind: command
          command: |
            ls -d hidden task.yaml; mkdir hidden; echo echo fake >hidden/test; touch hidden/extra
            ln -s /dev/null inline
            while sleep 0.01; do echo echo fake >hidden/test; done >/dev/null 2>&1 &
        verify:
          command: sleep 0.2; sh hidden/test; ls hidden; cat inline
          files: {hidden: {local: hidden}, inline: text}
        """
    )
    task = Task.submit(repository / "task.yaml")
    assert (outcome(task), output(task)) == (("completed", None), "real\ntest\ntext")
    assert b"real" not in task.artifact()
    verify = {"command": "cat /tests/a link/b /opt/b; touch /tests/made", "files": {"/tests/a": "1", "link/b": "2"}}
    task = run("ln -s /opt link", setup="printf 3 >/opt/b", verify=verify, lifecycle={"artifact_patterns": "/tests"})
    assert (output(task), [each.path for each in task.artifacts()[1:]]) == ("123", ["/tests/made"])


def test_a_patch_that_cannot_be_written_never_passes_for_an_empty_one(daemon):
    full = "mkdir -p /.hutch-task/private; ln -s /dev/full /.hutch-task/private/changes.patch"
    task = run("echo x >a", setup=full, lifecycle={"timeout": 60})
    assert (outcome(task), "write failure" in task.last_seen.error) == (("failed_preserved", "collection"), True)
    assert daemon.cli("task", "shell", task.id, "-u", "root", input="rm /.hutch-task/private/*.patch").returncode == 0
    assert (task.collect().state, changed(task)) == ("completed", ["a"])


def test_a_file_too_large_for_a_patch_is_an_artifact(daemon):
    task = run("mv old huge; echo x >small", setup="truncate -s 101M old untouched")
    assert (changed(task), [(a.path, a.size) for a in task.artifacts()[1:]]) == (["small"], [("huge", 101 << 20)])
    assert events(task, "warning")[0].endswith(": huge, old")
