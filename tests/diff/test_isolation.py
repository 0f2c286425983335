from fuzzer.diff.isolation import Isolation
from fuzzer.sources.generator import RECIPES, Genome
from fuzzer.sources.mixer import Made
from tests.cases import call, case_of, tensor


def chain(*operators, dtype="float32"):
    nodes = [call(f"v{i}", f"torch.{name}", f"v{i - 1}" if i else "x") for i, name in enumerate(operators)]
    return Made(case_of([tensor("x", 3, 4, dtype=dtype)], nodes), Genome((), ()), RECIPES)


def test_each_call_is_tried_alone_once_for_each_dtype_and_small_cases_come_first(runner):
    isolation = Isolation(runner)
    for made in (chain("exp", "t", "sin", "tanh"), chain("sin", "cos"), chain("cos", "t", "t", dtype="float16")):
        isolation.offer(made)
    isolation.offer(chain("erf"))
    cases = [made.case for made in iter(isolation.next_case, None)]
    tried = [([node.op for node in case.nodes], [(s.layout.shape, s.dtype) for s in case.inputs]) for case in cases]
    assert tried == [
        (["torch.sin"], [((3, 4), "float32")]),
        (["torch.cos"], [((3, 4), "float32")]),
        (["torch.cos"], [((3, 4), "float16")]),
        (["torch.exp"], [((3, 4), "float32")]),
        (["torch.tanh"], [((4, 3), "float32")]),
    ]
