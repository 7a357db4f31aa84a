"""The Python side of machine.h."""

import ctypes
import fcntl
import mmap
import struct

MIB = 1 << 20
_LOCK = struct.Struct("hhqqi4x")


def _numbers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Card(ctypes.Structure):
    _fields_ = [
        ("uuid", ctypes.c_char * 96),
        ("name", ctypes.c_char * 96),
        *_numbers("bus minor total reserved used load celsius milliwatts"),
        *_numbers("error hangs crashes unified mig ecc_errors recovery_action"),
        ("links", ctypes.c_int64 * 4),
        *_numbers("multiprocessors hides_processes takes_limits soft_limit hard_limit"),
        ("limited_cgroup", ctypes.c_char * 512),
        *_numbers("worked_until"),
    ]

    @property
    def id(self):
        return self.uuid.decode()


class Holder(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_int64 * 16), *_numbers("card queued done")]


class Machine(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_char * 32),
        *_numbers("error count xid_count"),
        ("xids", ctypes.c_int64 * 2 * 64),
        ("cards", Card * 16),
        *_numbers("holders_used"),
        ("holders", Holder * 128),
    ]

    @classmethod
    def beside(cls, folder):
        path = folder / "standin-machine"
        with path.open("a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            path.chmod(0o666)
            machine = cls.from_buffer(mmap.mmap(file.fileno(), 0))
        machine.path = path
        return machine

    def processes(self):
        """The holders that are alive, by PID."""
        found = {}
        with self.path.open("r+b") as file:
            for index in range(self.holders_used):
                byte = _LOCK.pack(fcntl.F_WRLCK, 0, index, 1, 0)
                kind, *_, pid = _LOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, byte))
                if kind != fcntl.F_UNLCK:
                    found[pid] = self.holders[index]
        return found

    def held_mib(self, card=0):
        return sum(holder.bytes[card] for holder in self.processes().values()) / MIB

    def add(self, mib=24000, name="NVIDIA A10", reserved_mib=0, **fields):
        index = self.count
        self.cards[index] = Card(
            uuid=f"GPU-{index + 1:08x}-5ca1-ab1e-0000-00000000c0de".encode(),
            name=name.encode(),
            total=mib * MIB,
            reserved=reserved_mib * MIB,
            # Not the index, which it often is not on real machines.
            **{"bus": 0x1A + index, "minor": (index + 3) % 16, **fields},
        )
        self.count += 1
        return self.cards[index]

    def raise_xid(self, index, xid):
        self.xids[self.xid_count % 64][:] = index, xid
        self.xid_count += 1
