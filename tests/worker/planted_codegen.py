"""Faults in Inductor's generation of Triton, as edits of each kernel. A GPU lets all of them pass on a small tensor."""

import re

from torch._inductor.codegen.triton import TritonKernel

_STORE = r"^( +)tl\.store\((out_ptr0) \+ \((x\d)\), (\w+), xmask\)$"
EDITS = {
    "out-of-bounds": (r"(tl\.load\(in_ptr0 \+ \(x\d\)), xmask\)", r"\1, None)"),
    "unwritten": (_STORE, r"\1tl.store(\2 + (\3), \4, xmask & (\3 != 1))"),
    "race": (_STORE, r"\1tl.store(\2 + (\3 + 1), \4, \3 + 1 < xnumel)\n\1tl.debug_barrier()\n\g<0>"),
    "block-size": (r"tl\.load\((in_ptr\d) \+ \((x\d)\), xmask", r"tl.load(\1 + (\2 % XBLOCK), xmask"),
}


def editing(pattern, replacement):
    generate = TritonKernel.codegen_kernel
    return lambda *args, **kwargs: re.sub(pattern, replacement, generate(*args, **kwargs), flags=re.MULTILINE)


def plant(name):
    TritonKernel.codegen_kernel = editing(*EDITS[name])
