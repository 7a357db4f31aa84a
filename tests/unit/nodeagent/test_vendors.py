"""What differs between the vendors stands behind one interface."""

import ast
from pathlib import Path

import nodeagent
from gpuslice.objects.names import VENDORS
from nodeagent.core.settings import NodeSettings
from nodeagent.core.vendors import TRAITS
from nodeagent.host.drivers import drivers_on
from nodeagent.host.files import Host


def test_every_vendor_has_its_traits_and_its_driver(tmp_path):
    drivers = drivers_on(Host(tmp_path), NodeSettings())
    assert TRAITS.keys() == drivers.keys() == set(VENDORS)
    assert all(driver.why_absent() for driver in drivers.values())


def test_nothing_outside_the_backends_compares_with_a_vendors_name():
    root = Path(nodeagent.__file__).parent
    found = [
        f"{file.relative_to(root)}:{part.lineno}"
        for folder in ("core", "host", "kubelet", "loops")
        for file in (root / folder).glob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Compare | ast.MatchValue)
        for part in ast.walk(node)
        if isinstance(part, ast.Constant) and part.value in VENDORS
    ]
    assert found == []
