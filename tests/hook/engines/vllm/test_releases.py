"""Every name, field and signature that the plugin touches, against the source of each release."""

import pytest

from moescope.hook.engines.vllm import seams
from moescope.hook.seams import Seam
from tests.support.releases import missing_in
from tests.support.vllm_cluster import declared_seams

MINORS = (24, 30, 31, 32, 33, 34, 35, 36)
EVERYWHERE = ("COUNTING", "V2_BATCH", "RECOMPUTATION", "PLACEMENT", "RELOADS", "UPDATES", "STEERING")
SOMEWHERE = {
    "FINGERPRINT": MINORS,
    "V1_BATCH": range(34),
    "SERVER_ARGUMENTS": range(30, 37),
    "SUPERVISED_ARGUMENTS": range(30, 37),
    "CHECKS": range(30, 37),
    "UNKNOWN_LAYERS": range(30, 37),
    "MICROBATCH_START": range(33, 37),
    "BALANCER": range(30, 37),
    "STATIC_PLACEMENT": [36],
    "MONOKERNEL": range(33, 37),
}


def seams_of(name):
    part = getattr(seams, name)
    return (part,) if isinstance(part, Seam) else part


@pytest.mark.parametrize("minor", MINORS)
def test_a_release_has_the_parts_that_it_should(minor):
    faults = {name: missing_in(f"vllm-0.{minor}.0", seams_of(name)) for name in (*EVERYWHERE, *SOMEWHERE)}

    absent = {name for name, minors in SOMEWHERE.items() if minor not in minors}
    assert {name: why for name, why in faults.items() if why and name not in absent} == {}
    assert [name for name in absent if not faults[name]] == []


def test_no_seam_is_left_out_of_that():
    assert set(declared_seams()) == {seam for name in (*EVERYWHERE, *SOMEWHERE) for seam in seams_of(name)}
    assert f"0.{MINORS[1]} to 0.{MINORS[-1]}" == seams.SUPPORTED
