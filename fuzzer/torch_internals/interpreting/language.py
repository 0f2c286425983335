"""Switches `triton.language` over to the interpreter for the time of a launch.

TRITON_INTERPRET would do that for the whole process, which may also have to compile for a real GPU.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from fuzzer.torch_internals.interpreting import arithmetic, folds, shapes
from fuzzer.torch_internals.interpreting.conditions import Gap
from fuzzer.torch_internals.interpreting.memory import Memory

builder, semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
_ABSENT = object()


@contextlib.contextmanager
def interpreting(memory: Memory) -> Iterator[None]:
    changes = [*_changes(), (interpreter, "_interpreter", memory)]
    before = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in changes]
    for owner, name, value in changes:
        setattr(owner, name, value)
    try:
        with quietly():
            yield
    finally:
        for owner, name, value in before:
            delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def quietly() -> Any:
    """Masked lanes overflow and divide by zero. NumPy keeps this setting for each thread."""
    return np.errstate(all="ignore")


def rewritten(function: Any) -> Callable[..., Any]:
    """What the interpreter calls in place of a function under `triton.jit`."""
    if "_interpreted" not in vars(function):
        function.fn.__globals__["_triton_syntax"] = _Syntax
        function._interpreted = _Rewriter(function.fn).rewrite_ast()
    return function._interpreted  # type: ignore[no-any-return]


def scalar(value: Any, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value]).astype(arithmetic.numpy_type(dtype)), dtype), dtype)


@functools.cache
def _changes() -> list[tuple[Any, str, Any]]:
    """The interpreter works these out anew at every call of every helper."""
    builder.__class__ = arithmetic.Builder
    builder.options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    scope = interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_builtin(cuda_libdevice, builder, scope)
    changes = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
    scope.restore()
    changes |= {(libdevice, name): value for (owner, name), value in changes.items() if owner is cuda_libdevice}
    changes |= {(owner, f.__name__): f for owner in (tl, tl.core) for f in (folds.reduce, folds.associative_scan)}
    helpers = (item for item in vars(triton_helpers).items() if getattr(item[1], "__triton_builtin__", None) is True)
    changes |= {(triton_helpers, name): _as_compiled(f) for name, f in helpers if inspect.isfunction(f)}
    changes[JITFunction, "__call__"] = lambda function, *args, **kwargs: rewritten(function)(*args, **kwargs)
    changes[tl.tensor, "__index__"] = lambda tensor: int(tensor.handle.data.item())
    changes[tl.tensor, "__init__"] = shapes.initialize
    changes[tl.block_type, "with_element_ty"] = shapes.with_element_ty
    changes[tl.block_type, "to_ir"] = lambda block, builder: block
    changes[type(semantic), "broadcast_impl_value"] = staticmethod(shapes.broadcast)
    changes[interpreter, "_get_np_dtype"] = arithmetic.numpy_type
    changes[interpreter.TensorHandle, "__post_init__"] = lambda handle: None
    return [(owner, name, value) for (owner, name), value in changes.items()]


def _as_compiled(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's own builtins expect constants as the compiler has them."""
    keywords = (
        {"_semantic": semantic} if "_semantic" in inspect.signature(builtin, follow_wrapped=False).parameters else {}
    )
    return lambda *args: builtin(*(x if isinstance(x, tl.tensor) else tl.constexpr(x) for x in args), **keywords)


class _Syntax:
    """Python's own syntax, as Triton's compiler reads it."""

    @staticmethod
    def either(is_and: bool, *operands: Callable[[], Any]) -> Any:
        tensors = []
        for operand in operands:
            if isinstance(value := operand(), tl.tensor):
                tensors.append(value)
            elif bool(value) is not is_and:
                return value
        return functools.reduce(semantic.logical_and if is_and else semantic.logical_or, tensors) if tensors else value

    @staticmethod
    def negated(value: Any) -> Any:
        return semantic.not_(value) if isinstance(value, tl.tensor) else not value

    @staticmethod
    def test(value: Any) -> Any:
        if isinstance(value, tl.tensor) and value.handle.data.size > 1:
            raise Gap("a branch on a block")
        return value

    @staticmethod
    def loop(*bounds: Any, step: Any = 1, **_: Any) -> Iterator[Any]:
        dtype = functools.reduce(semantic.integer_promote_impl, (semantic.to_tensor(bound).dtype for bound in bounds))
        return (scalar(value, dtype) for value in range(*(*(0,) * (len(bounds) == 1), *bounds, step)[:3]))


class _Transformer(interpreter.ASTTransformer):  # type: ignore[misc]
    def visit_Assign(self, node: ast.Assign) -> Any:
        return super().visit_Assign(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, self.visit(value)) for value in node.values)
        return _call("either", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call("negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("test", node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_For(self, node: ast.For) -> ast.For:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) in ("range", "tl.range", "core.range"):
            node.iter.func = _call("loop").func
        return node


class _Rewriter(interpreter.FunctionRewriter):  # type: ignore[misc]
    ast_transformer = _Transformer()


def _call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name("_triton_syntax", ast.Load()), name, ast.Load()), list(args), [])
