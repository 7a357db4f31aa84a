"""Discovery against nvidia-smi."""

import json
import subprocess
import sys

import pytest


def test_the_agent_sees_what_nvidia_smi_sees(smi):
    pytest.importorskip("msgspec")
    order = {"backend": "nvidia", "settings": {}, "host_root": "/", "every_seconds": 1}
    command = [sys.executable, "-m", "nodeagent.devices.child"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdin.write(json.dumps(order).encode())
        child.stdin.close()
        seen = next(each for each in map(json.loads, child.stdout) if isinstance(each, dict))
        child.kill()
    assert seen["problem"] == ""
    cards = {card["id"]: card for card in seen["cards"].values()}
    fields = "uuid,name,driver_version,pci.bus_id,memory.total,memory.reserved,temperature.gpu"
    rows = smi(fields)
    assert cards.keys() == {row[0] for row in rows}
    for uuid, name, version, bus, total, reserved, celsius in rows:
        card = cards[uuid]
        assert (card["model"], card["driver_version"], card["problem"]) == (name, version, "")
        assert card["pci_address"] == bus.lower()[-12:]
        assert abs(card["gauges"]["celsius"] - int(celsius)) <= 10
        if total.isdecimal():
            assert abs((card["memory_bytes"] >> 20) - (int(total) - int(reserved))) <= 2
        assert card["unified"] != total.isdecimal()
