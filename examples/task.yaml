# yaml-language-server: $schema=../docs/task.schema.json
# A task that needs no API key. Run it with `hutch task run examples/task.yaml`.
metadata:
  name: fix-the-sum
setup: |
  echo 'def add(a, b): return a - b' > calc.py
agent:
  kind: command
  command: sed -i 's/a - b/a + b/' calc.py
verify:
  command: python3 check.py
  files:
    check.py: |
      from calc import add
      assert add(2, 2) == 4
      print("2 + 2 is 4")
