import re
from dataclasses import replace

import pytest

from nri_plugin.cli.render.node import draw, draw_machine
from nri_plugin.formats.status import ContainerView, Snapshot
from nri_plugin.model.outputs import Class
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import MACHINES, Shape
from nri_plugin.topology.sysfs import read_machine
from tests.support.machines import REAL_MACHINES, real_root

cpus = CpuSet.parse


@pytest.mark.parametrize("name", [*MACHINES, *REAL_MACHINES])
def test_every_cpu_has_one_mark_within_80_columns(name):
    machine = MACHINES[name].build() if name in MACHINES else read_machine(real_root(name))
    picture = draw_machine(machine, 80).plain
    assert picture.isascii()
    assert max(map(len, picture.splitlines())) <= 80
    cores = re.findall(r"(?<= )[o~]+(?= )", picture)
    assert sorted(map(len, cores)) == sorted(map(len, machine.cores))


def test_a_node_with_one_of_everything():
    machine = replace(Shape(1, 2, 1, 8, 2, 16).build(), isolated=cpus("7,15"))
    containers = (
        ContainerView("shop", "db", "main", Class.EXCLUSIVE, cpus("1-2,9"), cpus("0"), held=cpus("1-2,9-10")),
        ContainerView("shop", "db", "init", Class.EXCLUSIVE, cpus("3"), cpus("0"), finished=True),
        ContainerView("shop", "web", "main", Class.SHARED, cpus("4-6,12-14"), cpus("1"), confined=True),
        ContainerView("kube-system", "dns", "dns", Class.PLATFORM, cpus("0,8"), reasons=("not shown",)),
        ContainerView("shop", "big", "main", Class.REFUSED, reasons=("no room",), warnings=("no room",)),
    )
    assert draw(Snapshot(machine, containers, reserved=cpus("0,8")), 80).plain.splitlines() == [
        "1 socket, 2 NUMA nodes, 1 L3 cache, 8 cores, 16 CPUs",
        "",
        "socket 0",
        "  node 0: 16 GiB",
        "    L3 0 (part)  ## AA A- ..  0-3,8-11",
        "  node 1: 16 GiB",
        "    L3 0 (part)  :: :: :: ~~  4-7,12-15",
        "",
        "One mark a CPU:   A-Z exclusive   . shared   : shared, with confined containers",
        "   # reserved   ~ isolated   - kept idle",
        "",
        "  NAMESPACE/POD/CONTAINER  CLASS      CPUS       MEMS",
        "A shop/db/main             exclusive  1-2,9      0",
        "  shop/db/init             exclusive  3          0",
        "  shop/web/main            confined   4-6,12-14  1",
        "  kube-system/dns/dns      platform   0,8        -",
        "  shop/big/main            refused    -          -",
        "    ! no room",
    ]


def test_long_names_and_cpulists_fold_and_lose_nothing():
    machine = MACHINES["epyc-9965-2p-nps1"].build()
    view = ContainerView("n" * 63, "p" * 253, "c" * 63, Class.EXCLUSIVE, CpuSet.of(range(0, 768, 3)))
    picture = draw(Snapshot(machine, (view,)), 80).plain
    assert max(map(len, picture.splitlines())) <= 80
    table = picture.partition("MEMS")[2]
    assert (table.count("n"), table.count("p")) == (63, 253)
    assert "".join(re.findall("[0-9,]+", table)) == str(view.cpus)


def test_users_text_is_neither_markup_nor_escape_codes():
    text = "[red]\x1b[2J\x9b\u202e\n:smile:"
    view = ContainerView("ns", text, "c", Class.REFUSED, reasons=(text,), warnings=(text,))
    picture = draw(Snapshot(MACHINES["xeon-d-1718t-1p"].build(), (view,), warnings=(text,)), 80).plain
    assert picture.count(r"[red]\x1b[2J\x9b\u202e\n:smile:") == 3
