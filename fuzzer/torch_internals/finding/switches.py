"""Reads from a pass's source, and from that of its caller, the settings without which it does nothing."""

import ast
import inspect
import re
from typing import Any

from torch._inductor import config

Switch = dict[str, Any]

_SETTING = re.compile(r"\b(?:inductor_)?config\.([\w.]+)")
_GPU = re.compile(r"\bis_gpu\(|\"cuda\"")
# A guard that ends with a setting, or leaves at once without one.
_DEMAND = re.compile(
    r"if not (?:[\w.]*config\.|getattr\(config, \")([\w.]+)(?:\", False\))?:\s+return"
    r"|(?:return|and) [\w.]*config\.([\w.]+)[\s,)]*$",
    re.MULTILINE,
)


def around_names(tree: ast.AST) -> dict[str, Switch]:
    """For each name in a function, what the `if` statements ask for that stand around its least guarded use.

    That includes the settings that are on already, outermost first.
    """
    found: dict[str, Switch] = {}

    def visit(node: ast.AST, switch: Switch) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            found[ast.unparse(node)] = min(found.get(ast.unparse(node), switch), switch, key=len)
        guarded = node.body if isinstance(node, ast.If) else []
        inner = switch | _asked_by(node.test) if isinstance(node, ast.If) else switch
        for child in ast.iter_child_nodes(node):
            visit(child, inner if child in guarded else switch)

    visit(tree, {})
    return found


def in_guard(guard: Any) -> Switch:
    if getattr(guard, "__name__", "") == "<lambda>":  # its source cannot be told from that of the lines around it
        return {key: True for key in guard.__code__.co_names if _is_off(key) and key != "freezing"}
    return {key: True for keys in _DEMAND.findall(_source(guard)) for key in keys if _is_off(key)}


def asks_for_a_gpu(*functions: Any) -> bool:
    return any(_GPU.search(_source(function)) for function in functions)


def _source(function: Any) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return ""


def _asked_by(test: ast.expr) -> Switch:
    match test:
        case ast.BoolOp(op=ast.And(), values=terms):
            return {key: value for term in terms for key, value in _asked_by(term).items()}
        case ast.BoolOp(values=terms):
            return min(map(_asked_by, terms), key=len)
        case ast.Attribute() | ast.Compare(ops=[ast.NotEq()]):
            return {key: True for key in _SETTING.findall(ast.unparse(test)) if _is_off(key) or _is_on(key)}
    return {}


def to_set(switch: Switch) -> Switch:
    """A setting that is off at "none" is on at "all"."""
    off = (key for key in switch if not _is_on(key))
    return {
        key: "all" if key in config._config and config._config[key].default == "none" else switch[key] for key in off
    }


def to_unset(switch: Switch, *functions: Any) -> tuple[str, ...]:
    """The settings that are on, and that may keep a pass from running if they are not. The narrowest are first."""
    named = [key for function in functions for key in _SETTING.findall(_source(function))]
    return tuple(dict.fromkeys(key for key in (*named, *reversed(switch)) if _is_on(key)))


def _is_on(key: str) -> bool:
    return key in config._config and config._config[key].default is True


def _is_off(key: str) -> bool:
    return key in config._config and config._config[key].default in (False, "none")
