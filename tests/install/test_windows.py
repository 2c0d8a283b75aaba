"""The package works without the POSIX calls and the extension modules that Windows lacks."""

import subprocess
import sys

SCRIPT = """
# These libraries select their implementation for the real platform when they are imported.
import concurrent.futures.thread, filelock, numpy.random, PIL.Image, rich.progress, torch._dynamo
import os, pathlib, signal, sys

for name in (
    "register_at_fork sysconf fork forkpty sched_getaffinity sched_setaffinity getuid geteuid "
    "getpgid killpg setsid uname getloadavg statvfs fdatasync pread pwrite posix_fadvise "
    "posix_fallocate chown mkfifo lockf O_DIRECTORY O_NOFOLLOW"
).split():
    vars(os).pop(name, None)
for name in "SIGKILL SIGPIPE SIGHUP SIGALRM SIGUSR1 alarm setitimer pthread_sigmask".split():
    vars(signal).pop(name, None)
for name in "fcntl resource pwd grp termios fastcnn._cpu fastcnn._cuda triton".split():
    sys.modules[name] = None


def refuse_as_windows_does(event, arguments):
    if event == "open" and not isinstance(arguments[0], int) and os.path.isdir(arguments[0]):
        if sys._getframe(1).f_globals["__name__"].startswith("fastcnn"):
            raise PermissionError(f"cannot open the directory {arguments[0]}")
    if event == "os.rename":
        in_use = {os.path.realpath(link) for link in pathlib.Path("/proc/self/fd").glob("*")}
        if in_use & {os.path.realpath(path) for path in arguments[:2]}:
            raise PermissionError(f"cannot rename an open file: {arguments[:2]}")


sys.addaudithook(refuse_as_windows_does)

import fastcnn
from fastcnn import cli, layers

(x, y), _ = fastcnn.data.sample()
x, y = x[:32], y[:32] % 2
net = fastcnn.CNN([layers.Conv(2, 3), layers.MaxPool(), layers.Dense(2)], device="cpu")
for epochs in (1, 2):
    net.fit(x, y, epochs=epochs, checkpoint="checkpoint", resume=True)
net.save("model")
assert (fastcnn.load("model", device="cpu").predict_proba(x) == net.predict_proba(x)).all()

for index in range(4):
    os.makedirs(f"photos/{y[index]}", exist_ok=True)
    PIL.Image.fromarray(x[index, 0].numpy()).save(f"photos/{y[index]}/{index}.png")
assert len(fastcnn.data.folder("photos", 8)) == 4
assert cli.main(["predict", "model", "photos", "--device", "cpu"]) == 0

model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
expected = model(x / 255)
actual = fastcnn.accelerate(model)(x / 255)
actual.sum().backward()
torch.testing.assert_close(actual, expected)
"""


def test_import_fit_save_load_and_accelerate_without_posix_calls(tmp_path):
    command = [sys.executable, "-c", SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
