"""A `python` that starts at once. Each of its processes is forked from a server that has imported torch and timm.

The server imports nothing of fastdg's, so a command loads fastdg as it does for a user. A command that a fork would
not serve faithfully gets a fresh Python: one with options for the interpreter, or with other values of `READ_AT_START`.
The fork is the server's child, so this is not for tests of imports, of terminals or of what a parent's death does.
"""

import atexit
import gc
import importlib
import marshal
import multiprocessing.spawn
import os
import runpy
import selectors
import shlex
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

FRESH_PYTHON = os.fsdecode(multiprocessing.spawn.get_executable())  # which it keeps: it hands down more than streams
LIBRARIES = ("torch", "torchvision", "timm", "kornia", "nvidia.dali", "scipy.optimize", "chardet", "omegaconf")
READ_AT_START = ("LD_", "LANG", "LC_", "PYTHON", "OMP_", "HF_", "TRITON_INTERPRET", "TORCH_LOGS")
READ_LATER = ("PYTHONPATH", "PYTHON_EXEC")
FLAGS = ("-B", "-P", "-u")


@contextmanager
def warm_python(*launcher):
    """Gives the path of the executable. `launcher` is a command that starts the server, such as the null GPU's."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        address, executable = f"{folder}/socket", Path(folder, "python")
        listener.bind(address)
        listener.listen(64)
        client = [FRESH_PYTHON, "-I", "-S", str(Path(__file__).with_name("warm_client.py")), address]
        executable.write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
        executable.chmod(0o700)
        command = [*launcher, FRESH_PYTHON, "-P", __file__, str(listener.fileno()), executable]
        # It ends when its input does, so also if this process is killed.
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            listener.close()
            yield str(executable)


def _read_at_start(environment):
    return {
        name: value for name, value in environment.items() if name.startswith(READ_AT_START) and name not in READ_LATER
    }


def _parse(arguments):
    """The flags, and the rest from -m or -c on. None for any other kind of command."""
    count = next((n for n, word in enumerate(arguments) if word not in FLAGS), len(arguments))
    return (arguments[:count], arguments[count:]) if arguments[count : count + 1] in (["-m"], ["-c"]) else None


def _serve(listener):
    """Returns only in a fork, with its request."""
    began_with = _read_at_start(os.environ)
    selector = selectors.PollSelector()
    selector.register(listener, selectors.EVENT_READ)
    selector.register(sys.stdin, selectors.EVENT_READ)
    running = {}  # each process, with its client
    gc.disable()
    while True:
        (ready, _), *_ = selector.select()
        if ready.fileobj is sys.stdin:
            for process in running:
                os.kill(process, signal.SIGKILL)
            os._exit(0)
        elif ready.fileobj is listener:
            client, _ = listener.accept()
            message, streams, *_ = socket.recv_fds(client, 2**20, 3)
            request = marshal.loads(message) if message else ([], {})
            if _parse(request[0]) and _read_at_start(request[1]) == began_with:
                for name in LIBRARIES:  # not before they are needed
                    with suppress(ImportError):
                        importlib.import_module(name)
                gc.freeze()
                if not (process := os.fork()):
                    for each in (listener, client, *running.values()):
                        each.close()
                    return streams, *request
                running[process] = client
                selector.register(client, selectors.EVENT_READ, process)
                selector.register(os.pidfd_open(process), selectors.EVENT_READ, process)
                _tell(client, process)
            else:
                _tell(client, 0)
                client.close()
            for stream in streams:
                os.close(stream)
        elif isinstance(ready.fileobj, socket.socket):  # the client was killed
            selector.unregister(ready.fileobj)
            os.kill(ready.data, signal.SIGKILL)
        else:  # the process has ended
            with running.pop(ready.data) as client:
                _tell(client, os.waitstatus_to_exitcode(os.waitpid(ready.data, 0)[1]))
                with suppress(KeyError):
                    selector.unregister(client)
            os.close(selector.unregister(ready.fd).fd)


def _tell(client, number):
    with suppress(OSError):
        client.send(str(number).encode())


def _become(streams, arguments, environment, folder, ignored):
    """Puts this fork as a fresh Python would be, and runs the command."""
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    flags, (kind, program, *rest) = _parse(arguments)
    is_unbuffered = "-u" in flags or bool(environment.get("PYTHONUNBUFFERED"))
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        new = open(number, old.mode, encoding=old.encoding, errors=old.errors, closefd=False)  # noqa: SIM115
        new.reconfigure(line_buffering=is_unbuffered or name == "stderr" or new.isatty())
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    os.chdir(folder)

    def folders():
        return [str(Path(each).absolute()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]

    installed = [each for each in sys.path if each not in folders()]
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.path[:] = folders() + installed
    sys.orig_argv, sys.argv = [sys.executable, *arguments], [kind, *rest]
    sys.dont_write_bytecode |= "-B" in flags
    importlib.invalidate_caches()
    gc.set_threshold(20_000)  # as in conftest.py
    gc.enable()
    site.execsitecustomize()
    if "-P" not in flags:
        sys.path.insert(0, folder if kind == "-m" else "")
    main = sys.modules["__main__"] = type(sys)("__main__")
    if kind == "-m":
        runpy._run_module_as_main(program)
    else:
        exec(compile(program, "<string>", "exec"), vars(main))


def _end(status):
    """As Python ends, but for taking every module apart, which would copy all the server's pages."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    descriptor, sys.executable = sys.argv[1:]
    try:
        _become(*_serve(socket.socket(fileno=int(descriptor))))
    except SystemExit as ending:
        if isinstance(ending.code, int):
            _end(ending.code)
        raise
    _end(0)
