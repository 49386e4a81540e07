"""Stands in for `python`: has a server of warm.py run the command, passes signals on, and ends as the command does.

python -I -S warm_client.py SOCKET ARGUMENTS…
"""

import contextlib
import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

address, *arguments = sys.argv[1:]
ignored = [int(number) for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)  # until there is a process to pass them to
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(address)
socket.send_fds(server, [marshal.dumps((arguments, dict(os.environ), os.getcwd(), ignored))], [0, 1, 2])  # noqa: PTH109
process = int(server.recv(64))
if not process:  # only a fresh Python would do as this one is told
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    os.execv(sys.executable, [sys.executable, *arguments])


def pass_on(number, _):
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)


for number in PASSED_ON:
    signal.signal(number, pass_on)
signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
status = int(server.recv(64))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
