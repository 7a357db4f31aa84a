"""Keeps a test node away from the machine's network."""

import asyncio
import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def private_network():
    """For this thread and the processes that it starts: a loopback and nothing else."""
    with Path("/proc/thread-self/ns/net").open() as earlier:
        assert _libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            _renew_threads()
            yield
        finally:
            assert _libc.setns(earlier.fileno(), _CLONE_NEWNET) == 0
            _renew_threads()


def enter_network(file):
    """Joins the network that this file under /proc stands for."""
    if not file.samefile("/proc/thread-self/ns/net"):
        with file.open() as network:
            assert _libc.setns(network.fileno(), _CLONE_NEWNET) == 0


def enter_node(init, namespaces, cgroup_files):
    """As nsenter does: the caller goes on in a child on the node, and its parent waits outside."""
    for file in cgroup_files:
        file.write_text(str(os.getpid()))
    for namespace in [os.open(f"/proc/{init}/ns/{name}", os.O_RDONLY) for name in namespaces]:
        assert _libc.setns(namespace, 0) == 0, os.strerror(ctypes.get_errno())
        os.close(namespace)
    if child := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _renew_threads():
    """A thread stays in the network that it was born in."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
