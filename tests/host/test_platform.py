from nri_plugin.model.outputs import DesiredPlatform


def platform(node, weight=None, name="platform"):
    return DesiredPlatform(node.files.hierarchy.top_level(name), weight)


async def test_the_cgroup_is_ready_for_its_first_container_and_keeps_kubepods_weight(node):
    plan = platform(node)
    await node.enforce(platform=plan)
    assert node.files.read(f"{plan.cgroup}/cpu.weight") == "313"
    node.files.write(f"{node.files.hierarchy.kubepods}/cpu.weight", "235")
    await node.until(lambda: node.files.read(f"{plan.cgroup}/cpu.weight") == "235")


async def test_a_set_weight_wins(node):
    plan = platform(node, 5000)
    await node.enforce(platform=plan)
    assert node.files.read(f"{plan.cgroup}/cpu.weight") == "5000"


async def test_a_renamed_cgroup_goes_only_with_its_last_container(node):
    old = platform(node)
    await node.enforce(platform=old)
    container = node.files.path(f"{old.cgroup}/container")
    container.mkdir()
    await node.enforce(platform=platform(node, name="infra"))
    await node.idle()
    assert container.exists()
    assert not [call for call in node.systemd.calls if call[0] == "StopUnit"]
    container.rmdir()
    await node.until(lambda: not node.files.path(old.cgroup).exists())


async def test_an_operators_own_cgroup_stays_and_gets_its_weight_back(node):
    plan = platform(node)
    node.files.write(f"{plan.cgroup}/cpu.weight", "42")
    await node.enforce(platform=plan)
    assert node.files.read(f"{plan.cgroup}/cpu.weight") == "313"
    await node.enforce()
    await node.until(lambda: not node.files.notes.exists())
    assert node.files.read(f"{plan.cgroup}/cpu.weight") == "42"
