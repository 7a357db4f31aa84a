"""The Python side of machine.h."""

import ctypes
import mmap

MIB = 1 << 20


def _numbers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Card(ctypes.Structure):
    _fields_ = [
        ("uuid", ctypes.c_char * 96),
        ("name", ctypes.c_char * 96),
        *_numbers("bus minor total reserved used load celsius milliwatts"),
        *_numbers("error hangs crashes unified mig ecc_errors recovery_action"),
        ("links", ctypes.c_int64 * 4),
    ]

    @property
    def id(self):
        return self.uuid.decode()


class Machine(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_char * 32),
        *_numbers("error count xid_count"),
        ("xids", ctypes.c_int64 * 2 * 64),
        ("cards", Card * 16),
    ]

    @classmethod
    def beside(cls, folder):
        path = folder / "standin-machine"
        with path.open("a+b") as file:
            file.truncate(ctypes.sizeof(cls))
            path.chmod(0o666)
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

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
