"""Reduction passes for all that is neither structure nor size: traits, config, data, dtypes and spelling."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from fuzzer.model import edits, traits
from fuzzer.model.case import Arg, Case, Data, Input, Node
from fuzzer.model.operators import name_of
from fuzzer.model.vocabulary import FLOATS, is_real
from fuzzer.triage.minimize.problem import PLAINER_OPERATORS, Problem


def drop_traits(problem: Problem) -> None:
    for edit in traits.EDITS.values():
        problem.first([edit(problem.case)])
    problem.first([traits.updates_as_results(problem.case)])
    problem.first(
        traits.in_one_dtype(problem.case, dtype) for dtype in sorted(traits.dtypes_of(problem.case) & set(FLOATS))
    )


def drop_config(problem: Problem) -> None:
    def paths(tree: dict[str, Any]) -> list[tuple[str, ...]]:
        below = [(key, *path) for key, value in tree.items() if isinstance(value, dict) for path in paths(value)]
        return below + [(key,) for key in tree]

    def without(tree: dict[str, Any], gone: set[tuple[str, ...]], at: tuple[str, ...] = ()) -> dict[str, Any]:
        kept = {key: value for key, value in tree.items() if (*at, key) not in gone}
        return {
            key: without(value, gone, (*at, key)) if isinstance(value, dict) else value for key, value in kept.items()
        }

    def smaller(gone: set[tuple[str, ...]]) -> Case:
        return replace(problem.case, config=without(problem.case.config, gone))

    problem.in_chunks(lambda: sorted(paths(problem.case.config), key=len, reverse=True), smaller)
    problem.in_chunks(
        lambda: problem.case.extra_passes,
        lambda gone: replace(problem.case, extra_passes=tuple(n for n in problem.case.extra_passes if n not in gone)),
    )


def plain_data(problem: Problem) -> None:
    """Recipes for captured data come first, since sizes cannot change without them."""
    _edit_inputs(problem, traits.with_recipe)
    _edit_inputs(
        problem, lambda spec: replace(spec, data=Data(poison=spec.data.poison)) if spec.dtype in FLOATS else spec
    )


def plain_inputs(problem: Problem) -> None:
    _edit_inputs(problem, lambda spec: replace(spec, parameter=False))
    for edit in (
        *traits.INPUT_EDITS.values(),
        lambda spec: replace(spec, requires_grad=False),
        lambda spec: replace(spec, dynamic_dims=()),
        lambda spec: replace(spec, layout=replace(spec.layout, offset=0)),
        lambda spec: replace(spec, layout=replace(spec.layout, offset=min(spec.layout.offset, 1))),
        lambda spec: replace(spec, layout=replace(spec.layout, strides=None)),
    ):
        _edit_inputs(problem, edit)
    problem.exhaust(lambda: _fewer_odd_dtypes(problem.case))
    problem.in_chunks(
        lambda: [(call, name) for call, layouts in enumerate(problem.case.later_calls) for name in layouts],
        lambda gone: replace(
            problem.case,
            later_calls=tuple(
                {name: layout for name, layout in layouts.items() if (call, name) not in gone}
                for call, layouts in enumerate(problem.case.later_calls)
            ),
        ),
    )
    problem.first([replace(problem.case, seed=0)])


def plain_calls(problem: Problem) -> None:
    """`fake-cuda` takes any tensor for one of the device, so no probe would miss that keyword. A GPU would."""
    needed = () if is_real(problem.case.device) else ("device",)
    keywords = sorted({key for node in problem.case.nodes for key in node.kwargs}.difference(needed))
    simplifications: tuple[Callable[[Node], Node], ...] = (
        *traits.NODE_EDITS.values(),
        *(functools.partial(traits.without_keyword, key) for key in keywords),
        lambda node: replace(node, scopes=()),
        lambda node: replace(node, args=node.args[:-1]) if _may_lose_last(node) else node,
        _plainer_operator,
        lambda node: node.map(_plainer_scalar),
    )
    for edit in simplifications:
        _edit_nodes(problem, edit)


def _edit_inputs(problem: Problem, edit: Callable[[Input], Input]) -> None:
    problem.in_chunks(
        lambda: [spec.name for spec in problem.case.inputs if edit(spec) != spec],
        lambda chunk: edits.with_inputs(problem.case, lambda spec: edit(spec) if spec.name in chunk else spec),
    )


def _edit_nodes(problem: Problem, edit: Callable[[Node], Node]) -> None:
    problem.in_chunks(
        lambda: [node.name for node in problem.case.nodes if edit(node) != node],
        lambda chunk: edits.with_nodes(problem.case, lambda node: edit(node) if node.name in chunk else node),
    )


def _fewer_odd_dtypes(case: Case) -> Iterator[Case]:
    """One dtype at a time becomes float32, or changes places with it."""
    for dtype in sorted(traits.dtypes_of(case) - {"float32"}):
        for swap in ({dtype: "float32"}, {dtype: "float32", "float32": dtype}):
            yield edits.with_inputs(case, lambda spec: traits.retyped(spec, swap.get(spec.dtype, spec.dtype)))  # noqa: B023
    operands = ({ref.name for ref in node.refs()} for node in case.nodes)
    for names in operands:
        yield edits.with_inputs(case, lambda spec: traits.retyped(spec, "float32") if spec.name in names else spec)  # noqa: B023


def _may_lose_last(node: Node) -> bool:
    name = name_of(node)
    return len(node.args) > {"linear": 2, "layer_norm": 2, "split": 2, "cat": 1, "stack": 1, "unbind": 1}.get(name, 99)


def _plainer_operator(node: Node) -> Node:
    if node.op not in PLAINER_OPERATORS:
        return node
    return replace(traits.without_keyword("approximate", node), op=PLAINER_OPERATORS[node.op])


def _plainer_scalar(arg: Arg) -> Arg:
    return 2 if type(arg) is float else arg
