"""The ways to take a case through the compiler. Each gives a function that compiles when first called."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo import guards
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import compile_fx, config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes import freezing_patterns
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.utils import align_inputs_from_check_idxs
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fuzzer.model.case import Case
from fuzzer.model.events import Rewrite
from fuzzer.model.operators import mutates
from fuzzer.model.passes import Stage
from fuzzer.model.requests import Probe
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FAKE_CUDA, OPTION_GROUPS
from fuzzer.torch_internals.finding import registrations
from fuzzer.torch_internals.hooking import custom, hooks, kernel_hooks
from fuzzer.torch_internals.hooking.recording import Recording
from fuzzer.torch_internals.hooking.snapshots import as_lowered
from fuzzer.torch_internals.running import fake_cuda, poison, ranks
from fuzzer.torch_internals.running.fx_graph import build_module
from fuzzer.torch_internals.running.program import WHOLE_GRAPH
from fuzzer.torch_internals.stages import decisions

Function = Callable[..., Any]
PYTHON_RECURSION_LIMIT = 1000
KERNELS_SHARE = 0.4  # of a time limit. A slow interpreter is no hang of the compiler
# A cache hit would skip the passes.
_NO_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False, "autotune_remote_cache": False}


@contextlib.contextmanager
def compiler(probe: Probe, function: Function, recording: Recording, in_batch: bool = False) -> Iterator[Function]:
    """`function`, the case in Python, as the probe's route compiles it. Backward compiles late, so stay inside.

    `in_batch`, Dynamo keeps what it has compiled and counted.
    """
    case = probe.case
    pretending = case.device == FAKE_CUDA
    extra = [custom_pass for custom_pass in probe.custom if custom_pass.name in case.extra_passes]
    settings = {**_NO_CACHES, **_usable_config(case), **custom.hook_settings(extra, recording, pretending)}
    settings |= kernel_hooks.settings_for(recording)
    recording.without |= set(map(Rewrite, registrations.owners.difference(case.extra_passes)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(settings))
        stack.enter_context(functorch_config.patch(enable_autograd_cache=False))
        stack.enter_context(hooks.recorded(recording))
        # Inductor raises the limit for good, which would make one case's verdict depend on the cases before it.
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        if pretending:
            stack.enter_context(fake_cuda.pretending())
        if probe.route is not Route.PRE_GRAD:
            stack.enter_context(decisions.hooked(recording))
        if probe.is_interpreted:
            from fuzzer.torch_internals.interpreting.compiling import interpreted  # it needs Triton

            stack.enter_context(interpreted(fake_cuda.calls_addmm_activation(case), KERNELS_SHARE * probe.seconds))
        # Unless forced, pad_mm decides by timing kernels, which makes a verdict vary and holds up all workers of a GPU.
        if not case.config.get("force_shape_pad") and (pretending or probe.route is not Route.COMPILE):
            stack.enter_context(config.patch(shape_padding=False))
        if case.config.get("freezing"):
            _prepare_freezing(recording)
        if probe.route is Route.PRE_GRAD:
            fakes = any(custom_pass.stage is Stage.PRE_GRAD for custom_pass in extra)
            yield _on_first_call(functools.partial(_through_pre_grad, case, fakes))
        elif probe.route in (Route.TRACE, Route.AOT):
            build = functools.partial(_without_dynamo, case, probe.route is Route.TRACE)
            yield ranks.each(function, lambda _: _on_first_call(build))
        else:
            if not in_batch:
                stack.callback(torch._dynamo.reset)
                counters.clear()
            if hasattr(guards, "profile_guard_manager"):  # for a log, it flushes the CPU's caches and times the guards
                stack.enter_context(fake_cuda.answering(guards, "profile_guard_manager", 0.0))
            stack.enter_context(poison.poisoned())
            stack.enter_context(dynamo_config.patch(_dynamo_settings()))
            backend: Any = probe.backend if probe.route is Route.COMPILE else functools.partial(_all_passes, case)
            compiling = torch.compile(backend=backend, dynamic=case.dynamic or None)
            yield ranks.each(function, lambda own: _marking_dynamic(case, compiling(own)))


def left_to_eager(route: Route) -> str | None:
    """Why not all of the case that has just run was one compiled graph. Agreement with eager then shows nothing."""
    if route < Route.DYNAMO:
        return None
    for reason in (*counters["graph_break"], *counters["unimplemented"]):
        return f"Dynamo broke the graph, and ran a part of it in eager: {reason.strip().partition(chr(10))[0]}"
    return None if counters["stats"]["unique_graphs"] else "Dynamo compiled no graph, so all of it ran in eager"


def _usable_config(case: Case) -> dict[str, Any]:
    """The case's config, for this torch: releases add and drop settings, and move passes between option groups."""
    from torch._inductor.fx_passes import group_batch_fusion as batch
    from torch._inductor.fx_passes import split_cat

    usable = {key: value for key, value in case.config.items() if key in config._config}
    chosen = {name: dict(options) for key in OPTION_GROUPS for name, options in case.config.get(key, {}).items()}
    early = {*batch.PRE_GRAD_FUSIONS, *split_cat.PRE_GRAD_PATTERNS}
    late = {*batch.POST_GRAD_FUSIONS, *split_cat.POST_GRAD_PATTERNS}
    groups = zip(OPTION_GROUPS, (early, late), strict=True)
    moved = {key: {name: chosen[name] for name in chosen if name in names} for key, names in groups}
    return usable | moved if case.config.keys() & OPTION_GROUPS else usable


def _prepare_freezing(recording: Recording) -> None:
    """torch reads `weight_prepack` only in a process's first frozen compilation; here each case has its own."""
    if not config.cpp.weight_prepack:
        recording.without |= {Rewrite("mkldnn_fusion")}
    with config.patch({"cpp.weight_prepack": True}):
        freezing_patterns.lazy_init()


def _dynamo_settings() -> dict[str, Any]:
    # Past the limit Dynamo would quietly run eager, and remembered shapes would leak from one case into the next.
    wanted = {"recompile_limit": 128, "automatic_dynamic_local_pgo": False, "suppress_errors": False, **WHOLE_GRAPH}
    return {key: value for key, value in wanted.items() if key in dynamo_config._config}


def _on_first_call(build: Callable[[Sequence[Tensor]], Function]) -> Function:
    built: list[Function] = []

    def call(*args: Tensor) -> Any:
        if not built:
            built.append(build(args))
        return built[0](*args)

    return call


def _marking_dynamic(case: Case, compiled: Function) -> Function:
    def call(*args: Tensor) -> Any:
        for spec, tensor in zip(case.inputs, args, strict=False):
            for dim in spec.dynamic_dims:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return compiled(*args)

    return call


def _fakes(args: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    return mode, [mode.from_tensor(tensor, static_shapes=True) for tensor in args]


def _through_pre_grad(case: Case, fakes: bool, args: Sequence[Tensor]) -> Function:
    """Real tensors serve as example values where no user's pass reads them: small ones run faster than fakes."""
    if fakes:
        mode, examples = _fakes(args)
    else:
        mode, examples = contextlib.nullcontext(), [_copy(tensor) for tensor in args]
    with mode:
        module = compile_fx._recursive_pre_grad_passes(build_module(case, examples), examples)
    return _runner(case, module)


class _Interpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return as_lowered(target)(*args, **kwargs)


def _runner(case: Case, module: fx.GraphModule) -> Function:
    if case.device == FAKE_CUDA and not fake_cuda.calls_addmm_activation(case):
        fake_cuda.use_cuda_semantics(module.graph)
    interpreter = _Interpreter(module)
    interpreter.extra_traceback = False

    def run(*args: Any) -> Any:
        hooks.note_call(module.graph, args)
        return interpreter.run(*args)

    return run


def _copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def _without_dynamo(case: Case, may_trace: bool, args: Sequence[Tensor]) -> Function:
    mode, examples = _fakes(args)
    with mode:
        module = build_module(case, examples)
    with tracing(TracingContext(mode)):
        if may_trace and not (case.training or case.autocast or any(map(mutates, case.nodes))):
            return _traced(case, compile_fx._recursive_pre_grad_passes(module, examples), mode, examples)
        return _all_passes(case, module, examples)


def _traced(case: Case, module: fx.GraphModule, mode: Any, examples: Sequence[Tensor]) -> Function:
    """With nothing to differentiate or to make functional, AOTAutograd's two extra traces change nothing."""
    with mode, enable_python_dispatcher(), _use_lazy_graph_module(True), fx.traceback.preserve_node_meta():
        traced = make_fx(lambda *args: fx.Interpreter(module).run(*args), select_decomp_table())(*examples)
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in traced.graph.nodes):
        with config.patch(use_pre_grad_passes=False):  # an operator is itself written with updates in place
            return _all_passes(case, module, examples)
    traced.graph.eliminate_dead_code()
    with V.set_fake_mode(mode), enable_python_dispatcher():
        if _fixes_strides_early():
            compile_fx._recursive_record_original_output_strides(traced)
        traced = compile_fx._recursive_joint_graph_passes(traced, input_device=examples[0].device if examples else None)
        boxed = _post_grad_only(case, traced, examples, is_inference=True)
    return lambda *args: boxed(list(args))


@functools.cache
def _fixes_strides_early() -> bool:
    """Whether this torch promises the output strides from before the joint passes, or those from after them."""
    return "_recursive_record_original_output_strides" in compile_fx.compile_fx_forward.__code__.co_names


def _all_passes(case: Case, module: fx.GraphModule, examples: Sequence[Any]) -> Function:
    compiled: Function = compile_fx.compile_fx(module, examples, inner_compile=functools.partial(_post_grad_only, case))
    return compiled


def _post_grad_only(case: Case, module: fx.GraphModule, examples: Sequence[Any], **options: Any) -> Function:
    """What Inductor does to a graph up to lowering, which is replaced by running the graph."""
    pretending = case.device == FAKE_CUDA
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 2 * PYTHON_RECURSION_LIMIT))
    view_to_reshape(module)
    with torch.no_grad():
        mode = compile_fx.fake_tensor_prop(module, examples) or detect_fake_mode(examples)
    output = module.graph.output_node()
    promised = output.meta.get("original_output_strides") or itertools.repeat(None)
    orders = [_dense_order(result, strides) for result, strides in zip(output.args[0], promised, strict=False)]  # type: ignore[arg-type]
    realigning = _realigning(module.graph, examples, options.get("static_input_idxs", ()))
    with V.set_fake_mode(mode), fake_cuda.labelled_cuda(module.graph) if pretending else contextlib.nullcontext():
        compile_fx._recursive_post_grad_passes(module, is_inference=options.get("is_inference", False))
    view_to_reshape(module)  # lowering treats the two alike
    run = _runner(case, module)

    def boxed(args: list[Any]) -> list[Any]:
        with torch.no_grad(), torch._C._DisableAutocast():
            results = [_laid_out(result, order) for result, order in zip(run(*args), orders, strict=True)]
        # Generated code makes its views behind autograd's back. A true view would take on its base's requires_grad.
        given = set(map(id, args))
        args.clear()
        return [r.detach() if isinstance(r, Tensor) and r._is_view() and id(r) not in given else r for r in results]

    call = realigning(boxed)
    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _realigning(graph: fx.Graph, examples: Sequence[Any], static: Sequence[int]) -> Callable[[Function], Function]:
    """On a GPU, Inductor copies an input that has lost the alignment of its example, and passes may rely on that."""
    updates = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    updated = {node.args[0] for node in updates}
    positions = {i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in updated}
    watched = compile_fx.get_input_idxs_to_check(examples, static)
    return lambda boxed: align_inputs_from_check_idxs(boxed, watched, positions)


def _dense_order(result: Any, promised: Any) -> list[int] | None:
    """The dimensions of a dense graph output from outermost to innermost. Lowering restores this order."""
    value = result.meta.get("val") if isinstance(result, fx.Node) else None
    if not isinstance(value, Tensor):
        return None
    sizes, strides = ([_hint(n) for n in numbers] for numbers in (value.shape, promised or value.stride()))
    order = sorted(range(len(sizes)), key=lambda dim: -strides[dim])
    return order if torch.empty_strided(sizes, strides, device="meta").permute(order).is_contiguous() else None


def _hint(number: Any) -> int:
    return int(number.node.hint or 0) if isinstance(number, torch.SymInt) else int(number)


def _laid_out(result: Any, order: list[int] | None) -> Any:
    if order is None or result.dim() != len(order) or result.permute(order).is_contiguous():
        return result
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


@contextlib.contextmanager
def settings_restored() -> Iterator[None]:
    """Around a script that may set config for good."""
    before = {key: getattr(config, key) for key in ("freezing", *(stage.hook for stage in Stage))}
    tf32, limit = torch.backends.cuda.matmul.allow_tf32, sys.getrecursionlimit()
    try:
        with config.patch({**before, **_NO_CACHES, "force_disable_caches": config.force_disable_caches}):
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32
        sys.setrecursionlimit(limit)
        torch._dynamo.reset()
