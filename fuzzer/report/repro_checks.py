"""The last lines of a repro script: the calls, and the assertion that fails while the fault is there."""

from fuzzer.model.case import Case, Fill
from fuzzer.model.operators import draws_alike
from fuzzer.model.outcomes import Failure, Origin
from fuzzer.report.function_text import FunctionText
from oracles import Kind

_PROPERTIES = {Kind.DTYPE: "{}.dtype", Kind.SHAPE: "{}.shape", Kind.STRIDE: "{}.squeeze().stride()"}
_WIDENED = "x.detach().cpu().double().clone().requires_grad_(x.requires_grad) if x.is_floating_point() else x.cpu()"
Lines = tuple[list[str], list[str]]


def comparison(case: Case, failure: Failure, text: FunctionText, inputs: str, prints: bool = True) -> Lines:
    """The lines that belong under the case's autocast and grad mode, and those that follow them.

    If it `prints`, that is how far each side is from float64.
    """
    kind, in_eager = failure.kind, failure.origin is Origin.EAGER
    subject = "f" if in_eager else "compiled"
    if kind is Kind.ACCEPTS_INVALID:
        ours, theirs = (_with_backward(case, text, f"{name}(*{inputs})") for name in ("compiled", "f"))
        refusal = f"    {theirs}  # raises, so the compiled function should have"
        return [
            "try:",
            f"    {ours}",
            "except Exception as error:",
            '    print("refused:", error)',
            "else:",
            refusal,
        ], []
    if kind in (Kind.CRASH, Kind.RECURSION, Kind.TIMEOUT, Kind.OUT_OF_BOUNDS) or failure.graph_check:
        if not case.training:
            return [f"{subject}(*{inputs})"], []
        loss = "actual.sum()" if text.single else "sum(y.sum() for y in actual if y.requires_grad)"
        return [f"actual = {subject}(*{inputs})"], [
            f"if torch.is_tensor(loss := {loss}) and loss.requires_grad: loss.backward()"
        ]
    if kind in _PROPERTIES:
        spelled = _PROPERTIES[kind] if text.single else f"[{_PROPERTIES[kind].format('y')} for y in {{}}]"
        return [f"assert {spelled.format(f'compiled(*{inputs})')} == {spelled.format(f'f(*{inputs})')}"], []
    if kind is Kind.ALIAS and failure.output is None:
        storages = f"[x.untyped_storage() for x in {_leaves(text)}]"
        claim = f"assert compiled(*args).untyped_storage() not in {storages}, 'a view of an input'"
        return [*[f"args = {inputs}"] * (inputs != "args"), claim], []
    if failure.by_draws:
        return _distributions(kind, text, inputs), []
    non_finite = ", equal_nan=True" * any(spec.data.poison or spec.data.fill is Fill.CAPTURED for spec in case.inputs)
    theirs = f"torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {_WIDENED}, {inputs})" if in_eager else inputs
    calls = [f"ours, theirs = {inputs}, {theirs}", f"actual, expected = {subject}(*ours), f(*theirs)"]
    if draws_alike(case):
        calls = [f"actual, expected = {subject}(*(ours := {inputs})), f(*(theirs := {theirs}))"]
    if kind is Kind.ALIAS:
        index = "" if text.single else f"[{failure.output}]"
        return calls, [
            f"actual{index}.data.fill_(1000)  # the two must change the same elements",
            f"expected{index}.data.fill_(1000)",
            f"torch.testing.assert_close([ours, actual], [theirs, expected], rtol=0.1, atol=1{non_finite})",
        ]
    if kind is Kind.VALUES:
        calls, checks, exact = [f"actual, expected = {subject}(*{inputs}), f(*{theirs})"], [], ["exact = f(*wide)"]
    elif kind is Kind.MUTATION:
        checks, exact = ["actual, expected = ours, theirs  # the inputs, after the call"], ["f(*(exact := wide))"]
    else:
        checks = [*_gradients(text), "actual, expected = grads(actual, ours), grads(expected, theirs)"]
        exact = ["exact = grads(f(*wide), wide)"]
    options = non_finite + ", check_dtype=False, check_device=False" * in_eager
    return calls, [
        *checks,
        *(_baseline(inputs, exact) if prints and not in_eager else []),
        *_assertion(failure, options),
    ]


def _distributions(kind: Kind, text: FunctionText, inputs: str) -> list[str]:
    """As oracles/draws.py compares them."""
    results = {Kind.VALUES: "function(*args)", Kind.MUTATION: "(function(*args), args)[1]"}
    return [
        *(_gradients(text) if kind is Kind.GRADIENT else ()),
        "def measured(function, seed):",
        f"    args = {inputs}",
        "    torch.manual_seed(seed)",
        f"    for y in torch.utils._pytree.tree_leaves({results.get(kind, 'grads(function(*args), args)')}):",
        "        x = y.detach().flatten().cpu().double().nan_to_num(0, 0, 0)",
        "        x = torch.cat([torch.stack([x.abs().mean(), x.mean(), x.std(correction=0), *x.aminmax()]), x[:512]])",
        "        yield torch.cat([x, x[:1] * (~y.isfinite()).any().cpu()])",
        "runs = [map(torch.stack, zip(*(measured(g, seed) for seed in range(1, 33)))) for g in (compiled, f)]",
        "for got, want in zip(*runs):",
        "    gaps, margin = got[:, None] - want, 0.04 * (want.abs().median(0).values + want[:, 0].median())",
        "    assert max((s * gaps > margin).double().mean((0, 1)).max() for s in (1, -1)) < 0.9, 'distributions'",
    ]


def _baseline(inputs: str, exact: list[str]) -> list[str]:
    """Prints how far each side is from the same function in float64."""
    widened = _WIDENED.replace(".cpu()", "")
    return [
        "def flat(ys): return torch.cat([y.double().flatten().cpu() for y in torch.utils._pytree.tree_leaves(ys)])",
        "with contextlib.suppress(Exception):  # not every program runs in float64",
        f"    wide = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {widened}, {inputs})",
        *(f"    {line}" for line in exact),
        '    for name, y in ("eager", expected), ("compiled", actual):',
        '        print(f"{name}: distance from float64 is {flat(y).dist(flat(exact)):.3g}")',
    ]


def _assertion(failure: Failure, options: str) -> list[str]:
    """At default tolerances if those show the fault. Where rounding exceeds them too, a fix must still pass."""
    default = f"torch.testing.assert_close(actual, expected{options})"
    if failure.tolerance is None:
        return [default]
    own = f"torch.testing.assert_close(actual, expected, rtol=0, atol={failure.tolerance:.2g}{options})"
    if not failure.beyond_defaults:
        return [own]
    return ["try:", f"    {own}  # all that rounding explains", "except AssertionError:", f"    {default}"]


def _with_backward(case: Case, text: FunctionText, call: str) -> str:
    outputs = f"[{call}]" if text.single else call
    return f"torch.autograd.backward([y.sum() for y in {outputs} if y.requires_grad])" if case.training else call


def _gradients(text: FunctionText) -> list[str]:
    weighted = "(y * torch.arange(i, i + y.numel()).cos().view(y.shape).to(y)).sum()"
    return [
        "def grads(out, args):",
        f"    loss = sum({weighted} for i, y in enumerate({'[out]' if text.single else 'out'}))",
        "    if loss.requires_grad: loss.backward()",
        f"    return [torch.zeros_like(x) if x.grad is None else x.grad for x in {_leaves(text)} if x.requires_grad]",
    ]


def _leaves(text: FunctionText) -> str:
    grouped = any(expression.startswith("[") for expression in text.arguments.values())
    leaves = "torch.utils._pytree.tree_leaves(args)" if grouped else "args"
    return f"filter(torch.is_tensor, {leaves})" if text.takes_numbers else leaves
