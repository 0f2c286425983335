"""All the oracles together, on two functions that should be the same."""

import contextlib
import functools
import re
import subprocess

from torch._dynamo.exc import ObservedException, TorchRuntimeError

from oracles.draws import check_draws
from oracles.numeric import check_numbers
from oracles.observation import Function, InputMaker, observe, rerun_of
from oracles.structure import check_aliasing, check_strides, check_types
from oracles.verdict import Kind, Status, Verdict, failure

COMPILER_COMPLAINT = re.compile(r":\d+: error: (.*)")


def compare(reference: Function, candidate: Function, make_inputs: InputMaker, *, gradients: bool = False) -> Verdict:
    """Judge `candidate` against `reference`.

    `make_inputs` returns the arguments. It is called several times and must return equal, fresh tensors each time,
    since either function may change them. With `gradients`, those of the inputs that require one are judged too.
    """
    return compare_metered(reference, candidate, make_inputs, gradients, contextlib.nullcontext())


def compare_metered(
    reference: Function,
    candidate: Function,
    make_inputs: InputMaker,
    gradients: bool,
    meter: contextlib.AbstractContextManager[None],
    draws_alike: bool = False,
) -> Verdict:
    """`compare`, with `meter` entered for the judging alone, after both functions have run.

    `draws_alike` says that the two must draw the same numbers, since `make_inputs` seeds the generators.
    """
    reference_args = make_inputs()
    try:
        expected = observe(reference, reference_args, gradients)
    except Exception as refusal:
        try:
            observe(candidate, make_inputs(), gradients)
        except Exception:
            return Verdict(Status.INVALID, detail=describe(refusal), error=refusal)
        return failure(Kind.ACCEPTS_INVALID, f"it runs, but eager raises {describe(refusal)}", error=refusal)
    candidate_args = make_inputs()
    try:
        actual = observe(candidate, candidate_args, gradients)
    except Exception as error:
        kind = Kind.RECURSION if isinstance(root_cause(error), RecursionError) else Kind.CRASH
        return failure(kind, describe(error), error=error)
    if wrong_type := check_types(expected, actual):
        return wrong_type
    with meter:
        by_draws = functools.partial(check_draws, reference, candidate, make_inputs, gradients)
        numbers = check_numbers(expected, actual, rerun_of(reference, make_inputs, gradients), by_draws, draws_alike)
        if numbers.failed:
            return numbers
        return check_aliasing(expected, actual) or check_strides(expected, actual) or numbers


def compare_with_float64(function: Function, make_inputs: InputMaker, *, gradients: bool = False) -> Verdict:
    """Judge `function`'s own kernels against the same operators in float64, on aligned copies on the CPU."""
    seen = observe(function, make_inputs(), gradients)
    return check_numbers(seen, None, rerun_of(function, make_inputs, gradients))


def root_cause(error: BaseException) -> BaseException:
    """The exception inside torch.compile's wrappers. For a failed process it is the one that quotes its output."""
    while isinstance(inner := getattr(error, "inner_exception", None) or error.__cause__, BaseException):
        if isinstance(inner, subprocess.CalledProcessError):
            break
        error = inner
    is_retold = isinstance(error, TorchRuntimeError | ObservedException) or "RecursionError" in str(error)
    return root_cause(error.__context__) if is_retold and error.__context__ is not None else error


def describe(error: BaseException) -> str:
    cause = root_cause(error)
    complaint = COMPILER_COMPLAINT.search(str(cause))
    said = complaint[1] if complaint else str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {said[:300]}".removesuffix(": ")
