"""The kernel's files for quiet CPUs, as plain files under a host root."""

from nri_plugin.sim.hostroot import write_files

CPU_DIR = "sys/devices/system/cpu"


class Kernel:
    """Interrupts, workqueues and sleep states of `count` CPUs."""

    def __init__(self, root, count):
        self.root = root
        self.irq_dir = root / "proc/irq"
        write_files(root / CPU_DIR, {"online": f"0-{count - 1}"})
        write_files(self.irq_dir, {"default_smp_affinity": f"{(1 << count) - 1:x}"})
        self._work_mask = root / "sys/devices/virtual/workqueue/cpumask"
        write_files(self._work_mask.parent, {"cpumask": f"{(1 << count) - 1:x}"})
        self._work_mask.with_name("cpumask_requested").hardlink_to(self._work_mask)
        self._latencies = [
            root / CPU_DIR / f"cpu{cpu}/power/pm_qos_resume_latency_us" for cpu in range(count)
        ]
        for file in self._latencies:
            write_files(file.parent, {file.name: 0})

    def set_irq(self, irq, cpus):
        write_files(self.irq_dir / str(irq), {"smp_affinity_list": cpus})

    @property
    def irqs(self):
        files = self.irq_dir.glob("*/smp_affinity_list")
        return {int(file.parent.name): file.read_text().strip() for file in files}

    @property
    def default(self):
        return (self.irq_dir / "default_smp_affinity").read_text().strip()

    @property
    def work_mask(self):
        return self._work_mask.read_text().strip()

    def set_work_mask(self, mask):
        self._work_mask.write_text(f"{mask}\n")

    def set_latency(self, cpu, value):
        self._latencies[cpu].write_text(f"{value}\n")

    @property
    def latencies(self):
        """Of the CPUs that have a limit."""
        values = enumerate(file.read_text().strip() for file in self._latencies)
        return {cpu: value for cpu, value in values if value != "0"}
