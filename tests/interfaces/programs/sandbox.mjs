import assert from 'node:assert/strict'
import { setTimeout as sleep } from 'node:timers/promises'
import { CommandExitError, FileNotFoundError, Sandbox, SandboxNotFoundError, Template, TimeoutError, Volume } from 'e2b'

const box = await Sandbox.create({ metadata: { job: 'a b&c' }, envs: { A: 'é' } })
const out = async (sandbox, command) => (await sandbox.commands.run(command)).stdout
assert.equal(await out(box, 'echo $A $PWD; sudo id -un'), 'é /home/user\nroot\n')
await assert.rejects(box.commands.run('exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)
await assert.rejects(box.commands.run('sleep 60', { timeoutMs: 500 }), TimeoutError)

const cat = await box.commands.run('cat', { background: true, stdin: true })
await box.commands.sendStdin(cat.pid, 'typed')
await box.commands.closeStdin(cat.pid)
assert.equal((await cat.wait()).stdout, 'typed')

let screen = ''
const terminal = await box.pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) })
await box.pty.resize(terminal.pid, { cols: 100, rows: 30 })
await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(screen, /30 100/)

const changes = []
await box.files.makeDir('d')
const watch = await box.files.watchDir('d', (event) => changes.push(event.name))
await box.files.write([{ path: 'd/a é', data: 'one' }, { path: 'd/empty', data: '' }])
assert.deepEqual((await box.files.list('d')).map((each) => each.name), ['a é', 'empty'])
assert.deepEqual([await box.files.read('d/a é'), await box.files.read('d/empty')], ['one', ''])
await assert.rejects(box.files.read('absent'), FileNotFoundError)
assert.equal(await (await fetch(await box.downloadUrl('d/a é', { useSignatureExpiration: 600 }))).text(), 'one')
while (!changes.includes('empty')) await sleep(20)
await watch.stop()

const listed = await Sandbox.list({ query: { metadata: { job: 'a b&c' }, state: ['running', 'paused'] } }).nextItems()
assert.deepEqual(listed.map((each) => each.sandboxId), [box.sandboxId])
assert.equal((await box.getMetrics())[0].memTotal, 2 ** 30)
await box.pause()
assert.equal(await box.isRunning(), false)
await Sandbox.connect(box.sandboxId)
const [fork] = await box.fork()
const copy = await Sandbox.create((await box.createSnapshot()).snapshotId)
assert.deepEqual([await fork.files.read('d/a é'), await copy.files.read('d/a é')], ['one', 'one'])
await box.kill()
await assert.rejects(Sandbox.connect(box.sandboxId), SandboxNotFoundError)

const volume = await Volume.create('data')
await volume.writeFile('/f', 'kept')
await Template.build(Template({ fileContextPath: '.' }).fromImage('base').copy('package.json', '/srv/'), 'built')
const built = await Sandbox.create('built', { volumeMounts: { '/data': volume } })
assert.equal(await out(built, 'ls /srv; cat /data/f'), 'package.json\nkept')
console.log('passed')
