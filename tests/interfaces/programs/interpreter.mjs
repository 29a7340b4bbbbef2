import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'

const box = await Sandbox.create()
await box.runCode('x = 20')
const run = await box.runCode('print("said"); x + 22')
assert.deepEqual([run.text, run.logs.stdout], ['42', ['said\n']])
assert.equal((await box.runCode('1 / 0')).error.name, 'ZeroDivisionError')
await assert.rejects(box.runCode('while True: pass', { timeoutMs: 500 }), /timed out/i)
assert.equal((await box.runCode('x')).text, '20')
assert.deepEqual((await box.listCodeContexts()).map((each) => each.cwd), ['/home/user'])
await box.kill()
console.log('passed')
