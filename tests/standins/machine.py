"""The Python side of machine.h."""

import ctypes
import fcntl
import itertools
import mmap
import struct

MIB = 1 << 20
H100_PROFILES = {"1g.10gb": 9984, "2g.20gb": 20096, "3g.40gb": 40448, "7g.80gb": 80896}
_instances = itertools.count(1)
_LOCK = struct.Struct("hhqqi4x")


def _numbers(names):
    return [(name, ctypes.c_int64) for name in names.split()]


class Gpu(ctypes.Structure):
    _fields_ = [
        ("uuid", ctypes.c_char * 96),
        ("name", ctypes.c_char * 96),
        *_numbers("bus minor total reserved used load celsius milliwatts"),
        *_numbers("error hangs crashes unified mig ecc_errors recovery_action"),
        ("links", ctypes.c_int64 * 4),
        *_numbers("multiprocessors hides_processes takes_limits soft_limit hard_limit"),
        ("limited_cgroup", ctypes.c_char * 512),
        *_numbers("worked_until parent slot gpu_instance compute_instance slices"),
        *_numbers("misreported_bytes compute_mode"),
        *_numbers("profile start width lacks_compute serial compute_error peak"),
        *_numbers("remapping_failed fabric_state fabric_status encoder_load decoder_load"),
        *_numbers("listings destruction_ms"),
    ]

    @property
    def id(self):
        return self.uuid.decode()


class Holder(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_int64 * 16), *_numbers("GPU queued done")]


class Machine(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_char * 32),
        *_numbers("error count xid_count"),
        ("xids", ctypes.c_int64 * 2 * 64),
        ("gpus", Gpu * 16),
        *_numbers("holders_used"),
        ("holders", Holder * 128),
        *_numbers("starts_slowly"),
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

    def held_mib(self, gpu=0):
        return sum(holder.bytes[gpu] for holder in self.processes().values()) / MIB

    def add(self, mib=24000, name="NVIDIA A10", reserved_mib=0, **fields):
        index = self.count
        self.gpus[index] = Gpu(
            uuid=f"GPU-{index + 1:08x}-5ca1-ab1e-0000-00000000c0de".encode(),
            name=name.encode(),
            total=mib * MIB,
            reserved=reserved_mib * MIB,
            # Not the index, which it often is not on real machines.
            **{"bus": 0x1A + index, "minor": (index + 3) % 16, **fields},
        )
        self.count += 1
        return self.gpus[index]

    def cut(self, index, *profiles):
        """Turns MIG on, with a new layout. Gives the instances."""
        gpu = self.gpus[index]
        gpu.mig = 1
        for each in self.gpus:
            each.parent *= each.parent != index + 1
        places = [each for each in range(self.count, 16) if not self.gpus[each].parent][::-1]
        # From the last slot, so that the first ones are empty.
        for slot, place, profile in zip(range(6, -1, -1), places, profiles, strict=False):
            number = next(_instances)
            self.gpus[place] = Gpu(
                uuid=f"MIG-{number:08x}-5ca1-ab1e-0000-00000000c0de".encode(),
                name=gpu.name + f" MIG {profile}".encode(),
                total=H100_PROFILES[profile] * MIB,
                minor=gpu.minor,
                slot=slot,
                gpu_instance=number % 14,
                slices=int(profile[0]),
            )
            self.gpus[place].parent = index + 1
        return [self.gpus[place] for place in places[: len(profiles)]]

    def raise_xid(self, index, xid):
        self.xids[self.xid_count % 64][:] = index, xid
        self.xid_count += 1
