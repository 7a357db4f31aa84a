"""The kernel's small files."""

import re
from pathlib import Path

KFD_TOPOLOGY = "class/kfd/kfd/topology/nodes"


def text_in(path: Path) -> str:
    """Returns nothing if the kernel has no answer."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_in(path: Path) -> int | None:
    text = text_in(path)
    return int(text) if text.isdecimal() else None


def table_in(path: Path) -> dict[str, int]:
    """Lines of a name and a number, with or without a colon."""
    rows = re.findall(r"^([\w()]+):?[ \t]+([0-9]+)", text_in(path), re.MULTILINE)
    return {name: int(number) for name, number in rows}


def pci_folder(sys: Path, address: str) -> Path:
    return sys / "bus/pci/devices" / address


def pcie_root_of(folder: Path) -> str:
    """Returns the CPU's port that a GPU hangs on. GPUs with the same one share a PCIe switch."""
    path = re.search(r"/pci[0-9a-f:]+/([0-9a-f:.]+)/", str(folder.resolve()))
    return path[1] if path else ""


def ram_bytes(proc: Path) -> int:
    return table_in(proc / "meminfo").get("MemTotal", 0) * 1024
