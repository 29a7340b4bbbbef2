import pytest
from support import runtime
from support.daemon import eventually
from support.forge import TOKEN, commit, git
from support.monitoring import metrics_of
from support.tasks import events, outcome, output, run, submit

from hutch import InvalidError, Sandbox, Secrets

pytestmark = pytest.mark.slow


def test_a_shallow_clone_of_a_branch_or_a_commit_with_submodules(daemon, forge):
    pinned = commit(module := forge.directory / "module", {"inner": "pinned\n"})
    commit(module, {"inner": "later\n"})
    first = commit(root := forge.directory / "outer", {"file": "first\n"})
    git(root, "update-index", "--add", "--cacheinfo", f"160000,{pinned},module")
    commit(
        root,
        {"file": "second\n", ".gitmodules": '[submodule "m"]\npath = module\nurl = git@git.example.com:git/module\n'},
    )
    git(root, "branch", "no", first)
    look = "cat file module/inner; git rev-list --count --all; git branch --show-current"
    asked = [{}, {"branch": "no"}, {"commit": first}, {"commit": first[:7], "branch": "work"}]
    tasks = [submit(look, repository={"url": forge.url("outer")} | more) for more in asked]
    expected = ["second\npinned\n1\nmain\n", "first\n1\nno\n", "first\n1\n", "first\n1\nwork\n"]
    assert [task.wait() and output(task) for task in tasks] == expected
    assert [task.last_seen.commit for task in tasks[1:]] == [first] * 3
    Secrets().set("GIT", TOKEN, hosts=["git.example.com"])
    task = run("echo x >>module/inner", repository={"url": forge.url("outer"), "secret": "GIT", "push_branch": "b"})
    assert "inside a submodule" in task.last_seen.error


def test_what_cannot_succeed_is_not_tried_again(daemon, forge):
    commit(forge.directory / "private-a", {"file": "x"})
    commit(forge.directory / "open", {"file": "x"})
    Secrets().set("WRONG", "not-the-token", hosts=["git.example.com"])
    cases = [
        ({"url": forge.url("absent")}, "not found"),
        ({"url": forge.url("open"), "branch": "absent"}, "absent not found"),
        ({"url": forge.url("open"), "commit": "a" * 40}, "the commit was not found"),
        ({"url": forge.url("private-a")}, "needs `repository.secret`"),
        ({"url": forge.url("private-a"), "secret": "WRONG"}, "Authentication failed"),
        ({"url": forge.url("open", "lan.example.net")}, "10.9.0.10 is a private address"),
    ]
    for task, message in [(submit("true", repository=repository), message) for repository, message in cases]:
        assert (outcome(task), events(task, "retry")) == (("failed", "staging"), [])
        assert message in task.last_seen.error
    assert (Sandbox.list(), list(daemon.home.glob("tasks/*/source*"))) == ([], [])


def test_passing_faults_are_tried_again_and_many_open_a_circuit(daemon, forge):
    commit(forge.directory / "flaky", {"file": "whole\n"})
    repository, moods = {"url": forge.url("flaky", "flaky.example.com")}, iter([503, None, None, "cut"])
    forge.mood = lambda: next(moods, None)
    task = run("cat file", repository=repository)
    assert (output(task), len(events(task, "retry"))) == ("whole\n", 2)
    forge.mood = lambda: 502
    failing = [submit("true", repository=repository) for _ in range(2)]
    assert {outcome(task) for task in failing} == {("failed", "staging")}
    assert "(tried 3 times)" in failing[0].last_seen.error
    held, other = submit("true", repository=repository), submit("true")
    assert eventually(lambda: held.info().waiting) == "Clones from flaky.example.com keep failing."
    forge.mood = lambda: None
    assert (outcome(other), outcome(held)) == (("completed", None),) * 2


def test_only_staging_has_the_credential_and_it_pushes_the_result(daemon, forge):
    commit(root := forge.directory / "private-b", {"file": "0\n", "legacy.txt": "a\r\n", "old/a": "a"})
    base = commit(root, {".gitattributes": "*.txt text\n"})
    Secrets().set("GIT", TOKEN, hosts=["git.example.com"])
    repository = {"url": forge.url("private-b"), "secret": "GIT", "push_branch": "result"}
    pry = "env | grep -c hutch-secret; grep -rlc hutch-secret .git; git ls-remote origin || echo refused"
    first = run(
        f"{pry}; echo 1 >>file; rm -r old; echo x >old",
        repository=repository,
        sandbox={"network": "public"},
        metadata={"name": "Count"},
    )
    assert (outcome(first), output(first)) == (("completed", None), "0\nrefused\n")
    assert git(root, "log", "-1", "--format=%H %P %s", "result") == f"{first.last_seen.pushed} {base} Count"
    assert git(root, "diff", "--name-status", base, "result").split() == ["M", "file", "A", "old", "D", "old/a"]
    with pytest.raises(InvalidError, match="began with a clone"):
        submit("true", repository=repository | {"from_task": submit("true").id})
    second = run("echo 2 >>file", repository=repository | {"from_task": first.id})
    assert git(root, "rev-parse", "result", "result~").split() == [second.last_seen.pushed, first.last_seen.pushed]
    assert git(root, "show", "result:file") == "0\n1\n2"
    rival = run("echo 3 >>file", repository=repository)
    assert (outcome(rival), rival.artifact().endswith(b"+3\n")) == (("failed", "push"), True)
    assert git(root, "rev-parse", "result") == second.last_seen.pushed
    assert not any(TOKEN.encode() in path.read_bytes() for path in daemon.home.glob("tasks/*/*"))


def test_a_clone_has_limits_of_time_and_disk(own_daemon, world, forge):
    commit(forge.directory / "large", {"zeros": bytes(40 << 20)})
    daemon = own_daemon(f'[pool]\nsize = 0\nspares = 0\n[limits]\ndisk = "32M"\n{world.settings()}', world=world)
    full = run("true", repository={"url": forge.url("large")})
    assert (outcome(full), events(full, "retry")) == (("failed", "disk_full"), [])
    staging = 4 * runtime.PACE
    with (daemon.home / "hutch.toml").open("a") as config:
        config.write(f"[tasks]\ntimeouts = {{clone = 0.5, staging = {staging}}}\nretries.git.first = 600\n")
    daemon.restart()
    forge.mood = lambda: 5.0
    slow = run("true", repository={"url": forge.url("large")})
    assert (slow.last_seen.error, Sandbox.list()) == (f"It was still staging after {staging}s.", [])
    assert "it took over 0.5s" in events(slow, "retry")[0]
    assert metrics_of(daemon)['hutch_errors_total{component="tasks",error_type="timeout",operation="git_clone"}'] == 1
