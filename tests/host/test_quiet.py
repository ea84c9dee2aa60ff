import asyncio
import errno
import random
import shutil
import socketserver
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from nri_plugin.host import files as _files
from nri_plugin.host.cgroup import tree
from nri_plugin.host.controllers.quiet import base, interrupts, partitions, workqueues
from nri_plugin.host.controllers.quiet.base import QuietNotes, format_mask, parse_mask
from nri_plugin.host.controllers.quiet.controller import QuietKinds
from nri_plugin.host.controllers.quiet.irqbalance import Irqbalance
from nri_plugin.model.outputs import QUIET_KINDS, DesiredHost, QuietCpus
from nri_plugin.sim.hostroot import write_files
from nri_plugin.topology.cpuset import CpuSet
from tests.support.cgroups import CGROUPFS, Files, failures_of_reset, reset
from tests.support.quiet import Kernel

one_driver = pytest.mark.parametrize("node", ["cgroupfs"], indirect=True)
IRQS = {1: "0-7", 2: "3-5", 3: "4", 4: "1"}


@pytest.fixture(autouse=True)
def no_workers_to_wait_for(monkeypatch):
    monkeypatch.setattr(workqueues, "SETTLE_SECONDS", 0)


@pytest.fixture
def kernel(node):
    kernel = Kernel(node.files.root, 8)
    for irq, cpus in IRQS.items():
        kernel.set_irq(irq, cpus)
    return kernel


@pytest.fixture
def on_write(monkeypatch):
    """Call it with a function of the path and the value, which may raise or return another value."""

    def install(kernel_does):
        def write(path, value, **options):
            _files.write_file(path, kernel_does(path, value) or value, **options)

        for module in (tree, base, interrupts):
            monkeypatch.setattr(module, "write_file", write)

    return install


def container(files, name, cpus, *kinds, started=True):
    pod = files.add_pod(name[0])
    path = f"{Path(pod).name}:cri-containerd:{name}" if files.hierarchy.systemd else f"{pod}/{name}"
    quiet = QuietCpus(name, pod, path, CpuSet.parse(cpus), frozenset(kinds or QUIET_KINDS))
    if started:
        files.write(f"{cgroup_of(quiet)}/cpuset.cpus", cpus)
    return quiet


def cgroup_of(quiet):
    scope = f"cri-containerd-{quiet.container_id}.scope"
    return f"{quiet.pod_cgroup}/{scope if ':' in quiet.cgroups_path else quiet.container_id}"


def partition(node, quiet):
    """Its state, and the exclusive CPUs of kubepods, the pod and the container."""
    cgroups = node.files.hierarchy.kubepods, quiet.pod_cgroup, cgroup_of(quiet)
    exclusive = [node.files.read(f"{each}/cpuset.cpus.exclusive") or "" for each in cgroups]
    return node.files.read(f"{cgroup_of(quiet)}/cpuset.cpus.partition"), *exclusive


def has_notes(node):
    return node.files.notes.with_name("quiet-values.json").exists()


async def undone(node):
    await node.enforce()
    await node.until(lambda: not has_notes(node) and not node.engine.withheld)


async def test_everything_is_applied_and_undone(node, kernel):
    kernel.set_latency(5, 50)
    quiet = container(node.files, "a", "4-5")
    await node.enforce(quiet=(quiet,), shared="0-3")
    await node.until(lambda: kernel.latencies == {4: "n/a", 5: "n/a"})
    assert (kernel.irqs, kernel.default) == ({1: "0-3,6-7", 2: "3", 3: "0-3", 4: "1"}, "cf")
    assert partition(node, quiet) == ("isolated", "4-5", "4-5", "4-5")
    assert not node.files.notes.exists()  # the file that older releases read

    await undone(node)
    assert (kernel.irqs, kernel.default, kernel.latencies) == (IRQS, "ff", {5: "50"})
    assert partition(node, quiet) == ("member", "", "", "")
    assert not node.engine.notes and not node.warning


@one_driver
async def test_a_mixed_container_gets_all_but_a_partition(node, kernel):
    quiet = replace(container(node.files, "a", "4-5"), mixed=True)
    await node.enforce(quiet=(quiet,), shared="0-3")
    await node.until(lambda: kernel.latencies == {4: "n/a", 5: "n/a"})
    assert (kernel.default, kernel.work_mask) == ("cf", "cf")
    assert not any(partition(node, quiet)) and not node.engine.withheld
    await undone(node)
    assert (kernel.irqs, kernel.work_mask, node.engine.notes) == (IRQS, "ff", {})


@one_driver
async def test_interrupts_stay_on_a_housekeeping_core(node, kernel):
    quiet = replace(container(node.files, "a", "4-7", "interrupts"), housekeeping=CpuSet.parse("4-5"))
    await node.enforce(quiet=(quiet,), shared="0-3")
    await node.until(lambda: kernel.irqs == IRQS | {1: "0-5"})
    assert kernel.default == "3f"
    await undone(node)
    assert kernel.irqs == IRQS


@one_driver
@pytest.mark.parametrize(("earlier", "during"), [("ff", "cf"), ("13", "03"), ("03", "03"), ("30", "30")])
async def test_kernel_work_leaves_before_a_partition_is_made_and_returns_after(
    node, kernel, on_write, earlier, during
):
    masks = []
    on_write(lambda path, value: masks.append(kernel.work_mask) if "/cpuset.cpus." in path else None)
    kernel.set_work_mask(earlier)
    quiet = container(node.files, "a", "4-5", "balancing")
    await node.enforce(quiet=(quiet,))
    await node.until(lambda: partition(node, quiet)[0] == "isolated")
    await undone(node)
    assert (set(masks), kernel.work_mask) == ({during}, earlier)


@pytest.mark.parametrize(("requested", "after"), [("ff", "ff"), (None, "cf")])
def test_cpus_that_a_partition_has_taken_already_are_judged_by_the_requested_mask(tmp_path, requested, after):
    folder = tmp_path / "sys/devices/virtual/workqueue"
    write_files(folder, {"cpumask": "cf"} | ({"cpumask_requested": requested} if requested else {}))
    notes = QuietNotes(tmp_path)
    mask = workqueues.Workqueues(tmp_path, notes)
    mask.keep_off(CpuSet.parse("4-5"))
    mask.give_back(all_but=CpuSet())
    assert (folder / "cpumask").read_text().strip() == after


@one_driver
async def test_old_workers_get_time_to_end_before_partitions_change(node, kernel, on_write, monkeypatch):
    steps = []
    monkeypatch.setattr(workqueues, "time", SimpleNamespace(sleep=lambda _: steps.append("pause")))
    on_write(lambda path, value: steps.append(Path(path).name))
    quiet = [container(node.files, name, cpus, "balancing") for name, cpus in (("a", "4-5"), ("b", "6-7"))]
    await node.enforce(quiet=tuple(quiet))
    await node.until(lambda: all(partition(node, each)[0] == "isolated" for each in quiet))
    await undone(node)
    assert steps[:2] == steps[-2:] == ["cpumask", "pause"] and steps.count("cpumask") == 2


@one_driver
async def test_a_cgroup_with_no_process_is_not_made_a_partition(node, kernel):
    quiet = container(node.files, "a", "4-5")
    node.files.write(f"{cgroup_of(quiet)}/cgroup.events", "populated 0")
    await node.enforce(quiet=(quiet,))
    await node.until(lambda: len(kernel.latencies) == 2)
    await node.idle()
    assert not partition(node, quiet)[0]

    node.files.write(f"{cgroup_of(quiet)}/cgroup.events", "populated 1")
    await node.until(lambda: partition(node, quiet)[0] == "isolated")


@one_driver
async def test_a_partition_that_its_removal_resets_is_not_made_again(node, kernel, monkeypatch):
    quiet = container(node.files, "a", "4-5")
    await node.enforce(quiet=(quiet,))
    await node.until(lambda: partition(node, quiet)[0] == "isolated")
    await node.idle()
    read, ended = tree.CgroupTree.read, threading.Event()

    def end_just_before(self, cgroup, file):
        if file == "cpuset.cpus.partition" and not ended.is_set():
            node.files.write(f"{cgroup}/cgroup.events", "populated 0")
            node.files.write(f"{cgroup}/{file}", "member")
            ended.set()
        return read(self, cgroup, file)

    monkeypatch.setattr(tree.CgroupTree, "read", end_just_before)
    other = container(node.files, "b", "6-7")
    await node.enforce(quiet=(quiet, other))
    await node.until(lambda: partition(node, other)[0] == "isolated")
    assert ended.is_set() and partition(node, quiet)[0] == "member"


@one_driver
@pytest.mark.parametrize("kind", QUIET_KINDS)
async def test_each_kind_changes_only_its_own(node, kernel, kind):
    quiet = container(node.files, "a", "4-5", kind)
    await node.enforce(quiet=(quiet,))
    await node.until(lambda: has_notes(node))
    await node.stop()
    changed = kernel.irqs != IRQS, bool(partition(node, quiet)[0]), bool(kernel.latencies)
    assert changed == tuple(each == kind for each in QUIET_KINDS)


@one_driver
@pytest.mark.parametrize("by", ["a later run", "a later run with no pods", "reset"])
async def test_what_an_earlier_run_left_is_undone(node, kernel, by):
    quiet = container(node.files, "a", "4-5")
    await node.enforce(quiet=(quiet,))
    await node.until(lambda: len(kernel.latencies) == 2)
    await node.restart()
    assert node.engine.withheld == quiet.cpus
    await node.host.enforce(DesiredHost(), 1)  # the runtime has not listed its containers yet
    await node.idle()
    assert kernel.default == "cf"

    if by == "reset":
        await node.stop()
        assert "3 interrupts may use the same CPUs as before" in await reset(node.files.root)
        assert await reset(node.files.root) == []
    else:
        await node.host.enforce(DesiredHost(no_pods=True) if "no pods" in by else DesiredHost(CGROUPFS), 1)
    await node.until(lambda: not has_notes(node))
    assert (kernel.irqs, kernel.default, kernel.latencies) == (IRQS, "ff", {})
    assert partition(node, quiet) == ("member", "", "", "")


@one_driver
async def test_a_pass_whose_thread_starts_after_the_stop_changes_nothing(node, kernel):
    parts = QuietKinds(node.files.root)
    parts.close()
    parts.apply(DesiredHost(CGROUPFS, quiet=(container(node.files, "a", "4-5"),)), QUIET_KINDS)
    assert (kernel.irqs, kernel.latencies, has_notes(node)) == (IRQS, {}, False)


@one_driver
async def test_drift_is_repaired_and_an_operators_new_choice_is_kept(node, kernel):
    quiet = container(node.files, "a", "4-5")
    await node.enforce(quiet=(quiet,), shared="0-3")
    await node.until(lambda: len(kernel.latencies) == 2)
    await node.stop()
    for irq, cpus in {1: "5-6", 2: "0-7", 3: "7", 4: "5", 9: "0-3,6-7"}.items():  # 9 is new, with our default
        kernel.set_irq(irq, cpus)
    kernel.set_latency(4, 0)
    node.files.write("/kubepods/cpuset.cpus.exclusive", "")
    node.files.write(f"{cgroup_of(quiet)}/cpuset.cpus.partition", "isolated invalid (Invalid cpu list)")
    await node.start()
    await node.enforce(quiet=(quiet,), shared="0-3")
    await node.until(lambda: len(kernel.latencies) == 2)
    assert kernel.irqs == {1: "6", 2: "3", 3: "7", 4: "1", 9: "0-3,6-7"}
    assert partition(node, quiet) == ("isolated", "4-5", "4-5", "4-5")

    kernel.set_latency(5, 0)  # with no change of plan
    await node.until(lambda: len(kernel.latencies) == 2)
    await undone(node)
    assert kernel.irqs == {1: "5-6", 2: "3-5", 3: "7", 4: "1", 9: "0-7"}


@one_driver
async def test_an_interrupt_that_will_not_move_is_named_to_whom_it_disturbs(node, kernel, on_write):
    def refuse(path, value):
        if "/irq/1/" in path or "/irq/3/" in path:
            raise OSError(errno.EIO, "Input/output error")

    on_write(refuse)
    (kernel.irq_dir / "1/effective_affinity_list").write_text("0\n")
    (kernel.irq_dir / "3/nvme0q5").mkdir()
    await node.enforce(quiet=(container(node.files, "a", "4"), container(node.files, "b", "5")))
    await node.until(lambda: node.engine.warning("a"))
    assert node.engine.warning("a").endswith("will not move 1 interrupt off its CPUs: 3 (nvme0q5)")
    assert not node.engine.warning("b") and kernel.irqs[2] == "3"
    await undone(node)
    assert not node.warning


@one_driver
@pytest.mark.parametrize("kind", QUIET_KINDS)
async def test_missing_access_names_the_charts_value_and_leaves_nothing_to_undo(node, kernel, on_write, kind):
    def read_only(path, value):
        raise OSError(errno.EROFS, "Read-only file system", path)

    on_write(read_only)
    await node.enforce(quiet=(container(node.files, "a", "4-5", kind),))
    await node.until(lambda: "quiet.enabled" in node.engine.warning("a"))
    assert "Read-only" in node.engine.warning("a")
    await node.stop()
    assert await reset(node.files.root) == [] and not has_notes(node)


@one_driver
async def test_interrupts_that_cannot_be_seen_cost_no_other_kind(node, kernel):
    hidden = kernel.irq_dir.rename(node.files.root / "hidden")
    await node.enforce(quiet=(container(node.files, "a", "4-5"),))
    await node.until(lambda: "quiet.enabled" in node.engine.warning("a"))
    assert len(kernel.latencies) == 2
    hidden.rename(kernel.irq_dir)
    await node.until(lambda: not node.engine.warning("a"))

    kernel.irq_dir.rename(hidden)
    await node.enforce()
    await node.until(lambda: "Cannot undo" in node.warning)
    await node.stop()
    assert "quiet.enabled" in await failures_of_reset(node.files.root)
    hidden.rename(kernel.irq_dir)
    await reset(node.files.root)
    assert kernel.irqs == IRQS


@one_driver
async def test_a_partition_is_read_back(node, kernel, on_write):
    invalid = "isolated invalid (Enable partition not permitted)"
    on_write(lambda path, value: invalid if value == "isolated" else None)
    await node.enforce(quiet=(container(node.files, "a", "4-5", "balancing"),))
    await node.until(lambda: invalid in node.engine.warning("a"))
    assert "CAP_SYS_ADMIN" in node.engine.warning("a")
    on_write(lambda path, value: None)
    await node.until(lambda: not node.engine.warning("a"))


async def test_cpus_are_withheld_from_before_a_partition_until_kubepods_has_them(
    node, kernel, on_write, monkeypatch
):
    effective = f"{node.files.hierarchy.kubepods}/cpuset.cpus.effective"
    withheld_at_writes = set()
    on_write(lambda path, value: withheld_at_writes.add(node.engine.withheld))
    quiet = container(node.files, "a", "4-5", "balancing")
    await node.enforce(quiet=(quiet,))
    await node.until(lambda: partition(node, quiet)[0])
    node.files.write(effective, "0-3,6-7")

    shutil.rmtree(node.files.path(cgroup_of(quiet)))
    await node.enforce()
    await node.until(lambda: partition(node, quiet) == (None, "4-5", "", ""))
    await node.restart()
    await node.enforce()
    await node.idle()
    assert node.engine.withheld == quiet.cpus and not node.warning
    monkeypatch.setattr(partitions, "PATIENCE", 0)
    await node.until(lambda: "has not got CPUs 4-5 back" in node.warning)

    node.files.write(effective, "0-7")
    await node.until(lambda: not node.engine.withheld and not node.warning)
    assert partition(node, quiet) == (None, "", "", "") and withheld_at_writes == {quiet.cpus}


@one_driver
async def test_a_partition_follows_what_the_runtime_has_applied(node, kernel, monkeypatch):
    quiet = container(node.files, "a", "4-5", "balancing", started=False)
    await node.enforce(quiet=(quiet,))
    await node.idle()
    assert not node.files.path(cgroup_of(quiet)).exists() and not node.engine.warning("a")

    for cpus, meanwhile in [("4-5", ""), ("4-7", "4-5"), ("6", "6"), ("2-3", "")]:
        await node.enforce(quiet=(container(node.files, "a", cpus, "balancing", started=False),))
        await node.until(lambda meanwhile=meanwhile: partition(node, quiet)[1:] == (meanwhile,) * 3)
        container(node.files, "a", cpus)
        await node.until(lambda cpus=cpus: partition(node, quiet) == ("isolated", cpus, cpus, cpus))
        await node.until(lambda cpus=cpus: str(node.engine.withheld) == cpus)

    monkeypatch.setattr(partitions, "PATIENCE", 0)
    await node.enforce(quiet=(container(node.files, "b", "4", "balancing", started=False),))
    await node.until(lambda: "its cgroup is not under" in node.engine.warning("b"))


@one_driver
async def test_exclusive_cpus_of_others_stay(node, kernel):
    node.files.write("/kubepods/cpuset.cpus.exclusive", "5,7")
    first, second = container(node.files, "a1", "4-5"), container(node.files, "a2", "2")
    await node.enforce(quiet=(first, second))
    await node.until(lambda: partition(node, second) == ("isolated", "2,4-5,7", "2,4-5", "2"))
    await node.enforce(quiet=(second,))
    await node.until(lambda: partition(node, second) == ("isolated", "2,5,7", "2", "2"))
    await undone(node)
    assert partition(node, second) == ("member", "5,7", "", "")


@one_driver
async def test_a_slow_kernel_delays_no_reply(node, kernel, on_write):
    entered, proceed = threading.Event(), threading.Event()
    on_write(lambda path, value: "exclusive" in path and (entered.set() or not proceed.wait(20)))
    quiet = container(node.files, "a", "4-5")
    assert await node.enforce(quiet=(quiet,), fence="0-3")
    await node.until(entered.is_set)
    assert await node.enforce(quiet=(quiet,), fence="0-2")
    assert partition(node, quiet)[0] is None
    proceed.set()


@pytest.mark.parametrize(("reads", "most_extra"), [(500, 16), (16384, 0)])
def test_a_long_ban_reaches_old_and_new_irqbalance(tmp_path_factory, reads, most_extra):
    root, quiet, lists = tmp_path_factory.mktemp("irq"), CpuSet.of(range(2, 300, 2)), []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            command = self.request.recv(reads).decode().rstrip("\0")
            if command == "setup":
                self.request.sendall(b"SLEEP 10 BANNED 00000000")
            else:
                lists.append(command.removeprefix("settings cpus "))
            self.request.close()  # as the real one does, with no shutdown first

    (root / "run/irqbalance").mkdir(parents=True)
    with socketserver.UnixStreamServer(str(root / "run/irqbalance/irqbalance7.sock"), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            Irqbalance(root, QuietNotes(root)).ban(quiet)
        finally:
            server.shutdown()
    banned = CpuSet.parse(lists[-1])
    assert quiet <= banned and len(banned - quiet) <= most_extra


class StandInIrqbalance:
    """Like the real one, it shows a new ban only after a scan."""

    def __init__(self, own):
        self.own = self.shown = self.banned = CpuSet.parse(own)

    async def serve(self, reader, writer):
        command = (await reader.readuntil(b"\0"))[:-1].decode()
        if command == "setup":
            writer.write(f"SLEEP 10 BANNED {self.shown.mask:08x}".encode())
        else:
            cpus = command.removeprefix("settings cpus ")
            self.banned = self.own if cpus == "NULL" else CpuSet.parse(cpus)
        writer.close()


@one_driver
@pytest.mark.parametrize("own", ["", "7"])
async def test_irqbalance_bans_quiet_cpus_beside_its_own(node, kernel, own):
    node.files.write("/system.slice/irqbalance.service/cgroup.procs", "7")
    first, second = container(node.files, "a", "4-5"), container(node.files, "b", "2")
    await node.enforce(quiet=(first,))
    await node.until(lambda: "irqbalance may move interrupts back" in node.engine.warning("a"))

    folder, irqbalance = node.files.root / "run/irqbalance", StandInIrqbalance(own)
    folder.mkdir()
    (folder / "irqbalance6.sock").touch()  # of one that was killed
    async with await asyncio.start_unix_server(irqbalance.serve, folder / "irqbalance7.sock"):
        for quiet in [
            (first,),
            (),
            (second,),
            (),
        ]:  # the second comes before it has shown that the first left
            await node.enforce(quiet=quiet)
            wanted = CpuSet.union(each.cpus for each in quiet) | irqbalance.own
            await node.until(lambda wanted=wanted: irqbalance.banned == wanted)
            if quiet:
                irqbalance.shown = wanted
        irqbalance.shown = irqbalance.banned
        await undone(node)
    assert not node.engine.warning("a")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(25))
def test_whenever_the_plugin_is_killed_all_comes_back(tmp_path, on_write, seed):
    dice, files, kernel = random.Random(seed), Files(tmp_path, CGROUPFS), Kernel(tmp_path, 8)
    before = {irq: str(CpuSet(dice.randrange(1, 256))) for irq in range(6)}
    for irq, cpus in before.items():
        kernel.set_irq(irq, cpus)

    def sometimes_kill(path, value):
        if dice.random() < odds:
            raise Killed

    def run(plan):
        parts = QuietKinds(tmp_path)
        try:
            return parts.apply(plan, QUIET_KINDS)
        except Killed:
            return None
        finally:
            parts.close()

    on_write(sometimes_kill)
    odds = 0.05
    for _ in range(10):
        cpus = dice.sample(range(1, 8), 6)
        quiet = [
            container(files, name, str(CpuSet.of(cpus[n::3]))) for n, name in enumerate(("a1", "a2", "b"))
        ]
        quiet = dice.sample(quiet, dice.randrange(4))
        if outcomes := run(DesiredHost(CGROUPFS, quiet=tuple(quiet))):
            taken = CpuSet.union(each.cpus for each in quiet)
            assert not any(each.not_quiet or each.failures for each in outcomes.values())
            for irq, now in kernel.irqs.items():
                now, left = CpuSet.parse(now), CpuSet.parse(before[irq]) - taken
                assert now == left or (now and not left and not now & taken)
            assert CpuSet.of(kernel.latencies) == taken
            assert parse_mask(kernel.work_mask) == CpuSet.parse("0-7") - taken
            assert CpuSet.parse(files.read("/kubepods/cpuset.cpus.exclusive") or "") == taken
    odds = 0
    run(None)
    assert (kernel.irqs, kernel.default, kernel.latencies, kernel.work_mask) == (before, "ff", {}, "ff")
    assert {file.read_text().strip() for file in files.path("").rglob("cpuset.cpus.[ep]*")} <= {"", "member"}
    assert not list(files.notes.parent.glob("*.json"))


@pytest.mark.parametrize(
    ("mask", "cpus"), [("0f", "0-3"), ("0100,00000000,00000001", "0,72"), ("80000000", "31")]
)
def test_masks_keep_their_width(mask, cpus):
    assert parse_mask(mask) == CpuSet.parse(cpus)
    assert format_mask(CpuSet.parse(cpus), like=mask) == mask


@one_driver
@pytest.mark.parametrize(("node_id", "given", "earlier"), [("1", "6-7", "4-7"), ("-1", "0-3,6-7", "0-7")])
def test_an_interrupt_that_appears_meanwhile_gets_its_usual_cpus_back(node, kernel, node_id, given, earlier):
    parts, quiet = QuietKinds(node.files.root), container(node.files, "a1", "4-5", "interrupts")
    write_files(node.files.root / "sys/devices/system/node/node1", {"cpulist": "4-7"})
    (kernel.irq_dir / "default_smp_affinity").write_text("ffff\n")  # with room for CPUs that are not there
    parts.apply(DesiredHost(CGROUPFS, quiet=(quiet,)), QUIET_KINDS)
    kernel.set_irq(9, given)
    write_files(kernel.irq_dir, {"9/node": node_id})
    parts.apply(None, QUIET_KINDS)
    assert kernel.irqs[9] == earlier
