from copy import deepcopy
from dataclasses import dataclass, replace

from nri_plugin.engine.changes import Change
from nri_plugin.policy.workload import Container


def test_programs_can_still_extend_copy_and_hash_them():
    @dataclass(frozen=True)
    class Named(Container):
        image: str = ""

    assert replace(Named("c", "p", "main"), image="db") == Named("c", "p", "main", image="db")
    assert deepcopy(Named("c", "p", "main", image="db")) == Named("c", "p", "main", image="db")
    assert len({Change("a"), Change("a"), Change("b")}) == 2
