from nri_plugin.model.outputs import Update
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.translate import write_adjustment


def test_the_pods_own_environment_wins():
    adjustment = api.ContainerAdjustment()
    change = Update("a", env={"CPUS": "2-3", "MEMS": "0", "FIRST": "1"})
    write_adjustment(change, adjustment, [b"FIRST=", b"MY_CPUS=1", b"X=CPUS=1", b"MEMS=1"])
    assert [(each.key, each.value) for each in adjustment.env] == [("CPUS", "2-3")]
