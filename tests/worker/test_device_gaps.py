"""A difference between the CPU's eager and CUDA's excuses only the outputs that it reaches."""

from msgspec.structs import replace

from fuzzer.model.case import Ref
from fuzzer.model.outcomes import Failure
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.worker import device_gaps
from oracles import Kind
from tests.cases import call, case_of, tensor

NORM = call("n", "torch.native_layer_norm", "x", [6], None, None, 1e-5)
WRONG_DTYPE = Failure(Kind.DTYPE, "")


def with_outputs(*outputs):
    case = case_of([tensor("x", 4, 6, dtype="bfloat16")], [NORM], device=FAKE_CUDA)
    return replace(case, outputs=outputs)


def test_only_the_statistics_of_a_norm_may_differ():
    assert "statistics" in device_gaps.difference(with_outputs(Ref("n", 0), Ref("n", 1)), WRONG_DTYPE)
    assert not device_gaps.difference(with_outputs(Ref("n", 0)), WRONG_DTYPE)
    assert device_gaps.comparable_part(with_outputs(Ref("n", 0), Ref("n", 1))).outputs == (Ref("n", 0),)
