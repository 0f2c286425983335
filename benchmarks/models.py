"""Whether `fusefuzz check` gives stock models a verdict, and what it costs beside compiling and running them once.

    python benchmarks/models.py [--model NAME]... [--device D] [--dtype T]... [--mode inference|training]... [--jobs N]

Needs transformers, and timm with torchvision. Weights are random and the layers few, but for the pretrained models,
which are checked only if named. Those are also run plainly for the ratios, both times with empty caches.
With --plant, a pass with a mistake about normalizations is installed, and `fusefuzz minimize` has to find it.
With --plant-in-layer, one normalization in the middle gets an epsilon of its own, which a planted lowering gets wrong.
Exits 1 unless every model has passed or, with a planted fault, has that pass or that layer named in a small case.
"""

import argparse
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from reviewing import patch_between

from fuzzer.diff import sides

TEXT = ("bert", "gpt2", "llama", "t5", "distilbert", "roberta", "mistral", "qwen2", "electra", "albert")
VISION = ("resnet18", "mobilenetv3_small_050", "vit_tiny_patch16_224", "convnext_atto", "mixer_s32_224")
PRETRAINED = ("distilbert/distilgpt2", "google-bert/bert-base-uncased", "google-t5/t5-small")
SMALL = {
    "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
    "intermediate_size": 128, "vocab_size": 512, "num_decoder_layers": 2, "head_dim": 16,
}  # fmt: skip
LOWERINGS, ODD_EPSILON = "torch/_inductor/lowering.py", 1.25e-5
PLANTED_LOWERING = f"""
def planted_add(x, y, *args, add=lowerings[aten.add.Tensor], **kwargs):
    return add(x, 0.5 if isinstance(y, float) and y == {ODD_EPSILON} else y, *args, **kwargs)
lowerings[aten.add.Tensor] = planted_add
"""


def text_model(name: str) -> Any:
    import transformers

    if name in PRETRAINED:
        return transformers.AutoModel.from_pretrained(name, use_cache=False)
    config = transformers.AutoConfig.for_model(name, use_cache=False, pad_token_id=0)
    for key, value in SMALL.items():
        if hasattr(config, key):
            setattr(config, key, value)
    return transformers.AutoModel.from_config(config)


def step(name: str, device: str, dtype: str, mode: str, answer: str = "") -> None:
    """The program that is checked. With a file for the `answer`, it singles a layer out and writes its name there."""
    import torch

    torch.manual_seed(0)
    if name not in VISION:
        model, tokens = text_model(name), torch.randint(500, (2, 16), device=device)
        inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if "t5" in name else {})
    else:
        import timm

        model = timm.create_model(name, **{"depth": 2} if "vit" in name else {})
        side = 224 if "224" in name else 64
        inputs = {"x": torch.randn(2, 3, side, side, device=device, dtype=getattr(torch, dtype))}
    if answer:
        norms = [(path, layer) for path, layer in model.named_modules() if "Norm" in type(layer).__name__]
        for _, layer in norms:  # some start at zero, which would hide all before them
            torch.nn.init.ones_(layer.weight)
        path, layer = norms[len(norms) // 2]
        setattr(layer, "eps" if hasattr(layer, "eps") else "variance_epsilon", ODD_EPSILON)
        Path(answer).write_text(path)
    model.to(device, getattr(torch, dtype)).train(mode == "training")
    with torch.set_grad_enabled(mode == "training"):
        result = torch.compile(model)(**inputs)[0]
    if mode == "training":
        result.float().square().mean().backward()


def adds_to_epsilon(graph: Any) -> None:
    import torch

    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.rsqrt.default):
        with graph.inserting_before(node):
            larger = graph.call_function(torch.ops.aten.add.Tensor, (node.args[0], 1e-3))
        larger.meta.update(node.meta)
        node.args = (larger,)


def with_planted_lowering(scratch: Path) -> dict[str, str]:
    """The variables that make it the torch of this process's children."""
    spec = importlib.util.find_spec("torch")
    text = Path(spec.origin).parents[1].joinpath(LOWERINGS).read_text()
    patch = patch_between(text, text + PLANTED_LOWERING, LOWERINGS)
    return sides.of_patch(patch, scratch).head.installation.environment


def measured(command: list[str]) -> tuple[float, float]:
    """CPU seconds, and the peak of the proportional set size in MiB, of the command and all that it starts."""
    process, seconds, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0.0, 0
    while process.poll() is None:
        try:
            family = [process, *process.children(recursive=True)]
            seconds = max(seconds, sum(sum(member.cpu_times()[:4]) for member in family))
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        except psutil.Error:
            continue
        time.sleep(1)
    return seconds, peak / (1 << 20)


def measured_cold(command: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as empty:
        return measured(["env", f"TORCHINDUCTOR_CACHE_DIR={empty}", f"TMPDIR={empty}", *command])


def check(options: argparse.Namespace, name: str, dtype: str, mode: str) -> bool:
    arguments = ["step", name, options.device, dtype, mode]
    with tempfile.TemporaryDirectory() as scratch:
        out = (options.out or Path(scratch)) / f"{Path(name).name}-{dtype}-{mode}"
        arguments += [str(answer := Path(scratch, "layer"))] * options.plant_in_layer
        command = ["minimize", f"--custom-pass={__file__}:{adds_to_epsilon.__name__}"] if options.plant else ["check"]
        command = [sys.executable, "-m", "fuzzer", *command, __file__, "--workers=1", f"--out={out}", "--", *arguments]
        ours = (measured_cold if name in PRETRAINED else measured)(command)
        summary = json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else {}
        layer = answer.read_text() if answer.exists() else ""
        line = f"{name:30} {dtype:9} {mode:10} {ours[0]:5.0f} s {ours[1]:6.0f} MiB"
        if name in PRETRAINED:
            plain = measured_cold([sys.executable, __file__, *arguments])
            line += f" ({ours[0] / plain[0]:.1f} and {ours[1] / plain[1]:.1f} times a plain run)"
    if options.plant_in_layer:
        found = [(f["in_program"], f["nodes"], f["source"], f["workaround"]) for f in summary.get("findings", ())]
        print(line, layer, *found, sep="  ", flush=True)
        return bool(found) and all(place.endswith(f", in {layer}") and nodes <= 6 for place, nodes, _, _ in found)
    if options.plant:
        found = [(finding["pass"], finding["nodes"]) for finding in summary.get("findings", ())]
        print(line, *(f"{blamed}, in {nodes} operators" for blamed, nodes in found), sep="  ", flush=True)
        return bool(found) and all(blamed == adds_to_epsilon.__name__ and nodes <= 6 for blamed, nodes in found)
    result = next(iter(summary.get("files", ())), {"verdict": "none", "fired": {}, "validated": {}})
    counts = f"{sum(result['validated'].values())} of {sum(result['fired'].values())} rewrites validated"
    print(line, result["verdict"], counts, *summary.get("warnings", ()), sep="  ", flush=True)
    return bool(result["verdict"] == "passed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", choices=TEXT + VISION + PRETRAINED)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", action="append")
    parser.add_argument("--mode", action="append", choices=("inference", "training"))
    parser.add_argument("--plant", action="store_true")
    parser.add_argument("--plant-in-layer", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    axes = (
        options.model or TEXT + VISION,
        options.dtype or ("float32", "bfloat16"),
        options.mode or ("inference", "training"),
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        if options.plant_in_layer:  # the caches do not see an edit of torch
            os.environ |= with_planted_lowering(Path(scratch)) | {"TORCHINDUCTOR_CACHE_DIR": f"{scratch}/cache"}
        return int(not all(list(threads.map(lambda each: check(options, *each), itertools.product(*axes)))))


if __name__ == "__main__":
    sys.exit(step(*sys.argv[2:]) if sys.argv[1:2] == ["step"] else main())
