import json
import re
import time
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hutch import InvalidError
from hutch.tasks.reading import json_schema, read_manifest

ROOT = Path(__file__).parents[2]
AGENT = "agent: {kind: command, command: true}\n"
TYPED = """\
metadata: {id: 007, name: null, labels: {on: off, version: 1.10}}
repository:
  url: https://example.com/a.git
  branch: 1.10
  commit: 0123e45
  push_branch: no
sandbox: {memory: 8g, cpus: 1.5, env: {DEBUG: true, PORT: 080}}
setup: [echo, null, 1_000]
agent:
  kind: claude
  prompt: |
    Fix the café.
    Then stop.
  max_cost: 5.00
depends_on: 12:30-is-no-time
lifecycle: {timeout: 1h30m, artifact_patterns: ./reports/}
""".replace("12:30-is-no-time", "first")


@pytest.mark.parametrize(
    "saved",
    [
        TYPED.encode(),
        TYPED.replace("\n", "\r\n").encode("utf-8-sig"),
        TYPED.replace("\n", "\r\n").encode("utf-16"),
        f"# A comment.\n---\n{TYPED}---\n".encode(),
    ],
    ids=["plain", "BOM and CRLF", "UTF-16", "markers"],
)
def test_values_mean_what_they_look_like(saved):
    manifest = read_manifest(saved)
    assert (manifest.metadata.id, manifest.metadata.labels) == ("007", {"on": "off", "version": "1.10"})
    repository = manifest.repository
    assert (repository.branch, repository.commit, repository.push_branch) == ("1.10", "0123e45", "no")
    assert (manifest.sandbox.memory, manifest.sandbox.env) == (8 << 30, {"DEBUG": "true", "PORT": "080"})
    assert (manifest.setup.command, manifest.agent.prompt) == (["echo", "null", "1_000"], "Fix the café.\nThen stop.\n")
    assert (manifest.lifecycle.timeout, manifest.lifecycle.artifact_patterns) == (5400, ["reports"])
    assert read_manifest(json.dumps(manifest.as_given(), indent="\t").encode()) == manifest


def test_a_null_is_left_out_at_any_depth():
    text = AGENT + "sandbox: {network: {allow: [a.com], deny: }, mounts: {/b: {url: 's3://bucket', region: null}}}"
    sandbox = read_manifest(text.encode()).sandbox
    assert (sandbox.network.deny, sandbox.mounts["/b"].region) == ([], "us-east-1")
    assert (
        read_manifest(b"agent: {kind: claude, prompt: x, base_url: 'http://a.com:/v1'}").agent.base_url
        == "http://a.com/v1"
    )


def test_a_json_number_may_have_an_exponent():
    assert (
        read_manifest(
            b'{"agent": {"kind": "claude", "prompt": "x"}, "lifecycle": {"timeout": 5.4E+03}}'
        ).lifecycle.timeout
        == 5400
    )


def test_anchors_and_merges():
    text = AGENT + "metadata: {labels: &l {a: b}}\nsandbox: {tags: {<<: *l, c: d}, env: *l}"
    sandbox = read_manifest(text.encode()).sandbox
    assert (sandbox.tags, sandbox.env) == ({"a": "b", "c": "d"}, {"a": "b"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            AGENT + "sandbox:\n  cpus: 1\n  memroy: 1G",
            "line 4: sandbox: unknown field 'memroy'; did you mean 'memory'?",
        ),
        (AGENT + "\nlifecycle:\n  timeout: soon", "line 4: lifecycle.timeout: 'soon' is not a duration"),
        (AGENT + "attempts: 1\nattempts: 2", "line 3: 'attempts' is already given on line 2"),
        (AGENT + "sandbox:\n\tcpus: 1", "line 3: .* spaces, not tabs"),
        ("agent:\n  kind: claude\n  prompt: Fix: it", "line 3: .* quote a value"),
        (AGENT + "lifecycle:\n  artifact_patterns:\n    - a\n    - ../b", "line 5: lifecycle.artifact_patterns.1"),
        (AGENT + "lifecycle: {artifact_patterns: ['a[b']}", "is not a pattern"),
        (AGENT + "lifecycle: {artifact_patterns: ['**.xml']}", "must stand alone"),
        (AGENT + "repository: {url: 'https://me:secret@example.com/a'}", "^(?!.*me:secret).*password"),
        (AGENT + "repository: {url: 'git@example.com:a'}", "must be an https://"),
        (AGENT + "repository: {url: 'https://example.com/a', branch: --upload-pack=x}", "cannot be the name"),
        (AGENT + "repository: {url: ., push_branch: a}", "push_branch needs the url of a git server"),
        (AGENT + "setup: !!python/name:os.system", "line 2: .* is a YAML tag"),
        (AGENT + "---\n" + AGENT, "line 3: a second document"),
        ("agent: {kind: command, command: x, max_cost: 1}", "max_cost does not apply"),
        ("agent: {kind: codex, prompt: x, max_cost: 1}", "needs prices"),
        ('{"agent": {"kind": "claude"},\n "agent": {}}', "line 2: 'agent' is already given"),
        ('{"agent": {"kind": "claude", "prompt": "x"},\n "attempts": 0}', "line 2: attempts"),
        (AGENT + "setup: [npm ci, npm test]", "with && between commands"),
        (AGENT + "setup: !%c0%80 x", "YAML tag"),
        (AGENT + "repository: {from_task: a, url: 'https://example.com/a'}", "only for push_branch"),
        ("agent: claude", "line 1: agent: must be a mapping, with keys such as kind"),
        (AGENT + "lifecycle:\n  artifact_patterns:\n  - *.xml", "line 4: .*quote a value that starts"),
        ("metadata: {}", "agent: Field required"),
        ("", "a manifest is a mapping"),
        (AGENT.encode() + "setup: café".encode("latin-1"), "line 2: .* UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(InvalidError, match=message.replace("?", r"\?") if message.endswith("?") else message):
        read_manifest(text if isinstance(text, bytes) else text.encode())


def test_what_is_past_a_limit_is_refused_without_being_built():
    doubling = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    chain = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(5000))
    began = time.process_time()
    for text in (doubling, chain, "[" * 500_000, "a: [" + "x," * 400_000 + "]"):
        with pytest.raises(InvalidError, match=r"more than \d+|nesting depth"):
            read_manifest(text.encode())
    assert time.process_time() - began < 10


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1), st.booleans())
def test_any_prompt_arrives_as_it_was_written(prompt, as_json):
    text = (json.dumps if as_json else yaml.safe_dump)({"agent": {"kind": "claude", "prompt": prompt}})
    assert read_manifest(text.encode()).agent.prompt == prompt


def test_the_published_schema_is_current_and_takes_the_documented_manifests():
    schema = json_schema()
    assert json.loads((ROOT / "docs/task.schema.json").read_text()) == schema
    documented = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)
    for text in (*documented, (ROOT / "examples/task.yaml").read_text(), AGENT + "sandbox: {network: none}"):
        read_manifest(text.encode())
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(AGENT + "sandbox: {memroy: 1G}"), schema)
