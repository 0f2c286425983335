"""Cases that run as several ranks: which of their values differ between ranks, and what makes such a program valid."""

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import Case, Node
from fuzzer.model.operators import COLLECTIVES, mutates, name_of, spelling_of

GROUP, WAIT = "0", "wait_tensor"  # the default group's name
USUAL_RANKS, MAX_RANKS = (2, 2, 2, 4, 3), 16
# The time to run a case grows with the square of their number.
MAX_COLLECTIVES = 48
_COALESCING = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
NAMES = (*_COALESCING, *(f"{name}_coalesced" for name in _COALESCING), "all_to_all_single", "broadcast", WAIT)
_SCATTERING = ("reduce_scatter", "all_to_all")
# Tensor-parallel fusions call kernels for GPUs that share memory. These lines put torch's plain forms in their place.
WITHOUT_SHARED_MEMORY = (
    "import torch.distributed._symmetric_memory as symm_mem",
    "# Plain collectives stand in for GPUs that share memory.",
    "symm_mem._is_test_mode, torch.distributed.is_nccl_available = True, lambda: True",
    'for fused in ("all_gather_matmul", "matmul_reduce_scatter"):',
    '    symm_mem.lib.impl(f"fused_{fused}", getattr(symm_mem, f"_fused_{fused}"), "CPU")',
)
# Around the loading of a pass's file that joins a process group, which would wait for the other ranks.
ALONE = (
    "@contextlib.contextmanager",
    "def alone(real=dist.init_process_group):  # the pass's file joins a group, and no other rank loads it",
    "    from torch.testing._internal.distributed.fake_pg import FakeStore",
    "    def join(backend=None, init_method=None, timeout=None, world_size=1, *_, **__):",
    '        backend, store = ("fake", FakeStore()) if world_size > 1 else ("gloo", dist.HashStore())',
    "        real(backend, rank=0, world_size=max(world_size, 1), store=store)",
    '    variables = dict(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")',
    '    with mock.patch.object(dist, "init_process_group", join), mock.patch.dict(os.environ, variables):',
    "        yield",
)


def is_collective(node: Node) -> bool:
    return spelling_of(node.op).namespace == COLLECTIVES and name_of(node) != WAIT


def has_any(case: Case) -> bool:
    return any(map(is_collective, case.nodes))


def is_sound(case: Case) -> bool:
    """Whether it waits for each collective before it uses the result or updates anything.

    Ranks may not train: their group is gone by the time that the backward graph is compiled.
    """
    if case.ranks and case.training:
        return False
    made = {node.name for node in case.nodes if is_collective(node)}
    if not made:
        return not any(spelling_of(node.op).namespace == COLLECTIVES for node in case.nodes)
    under_way = set[str]()
    for node in case.nodes:
        used = {ref.name for ref in node.refs()} & made
        if (used and name_of(node) != WAIT) or (under_way and mutates(node)):
            return False
        under_way = under_way - used | {node.name} & made
    is_whole = not under_way and made.isdisjoint(ref.name for ref in case.outputs)
    return is_whole and bool(case.ranks) and len(made) <= MAX_COLLECTIVES


def varying(case: Case) -> set[str]:
    """The names of the values that differ between ranks."""
    names = {spec.name for spec in case.inputs if spec.per_rank}
    names |= {spec.name for spec in case.inputs if spec.base in names}
    for node in case.nodes if case.ranks else ():
        inherits = not is_collective(node) and any(ref.name in names for ref in node.refs())
        if inherits or (is_collective(node) and name_of(node).startswith(_SCATTERING)):
            names.add(node.name)
    return names


def spread(case: Case, ranks: int) -> Case:
    """On so many ranks, each with its own data for the inputs that reach a collective before the result of any.

    The others may be a norm's weight or a residual, which a pass may take to be the same on all ranks.
    """
    later = set[str]()
    for node in case.nodes:
        if is_collective(node) or any(ref.name in later for ref in node.refs()):
            later.add(node.name)
    sent = set[str]()
    for node in reversed(case.nodes):
        if is_collective(node) or node.name in sent - later:
            sent.update(ref.name for ref in node.refs())
    return edits.with_inputs(replace(case, ranks=ranks), lambda spec: replace(spec, per_rank=spec.name in sent))


def on_one_rank(case: Case) -> Case:
    """Unless it has collectives, or a custom pass, which may ask for its rank in any graph."""
    return case if has_any(case) or case.extra_passes or not case.ranks else spread(case, 0)
