"""Exports a random bf16 checkpoint of a given size, and measures the memory, the disk and the time that it takes.

    python -m benchmarks.export_size 8B --work /some/folder

Each command runs in a process of its own. Its peak counts every resident page, those of mapped files too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

MOST_MEMORY = (1.3, 1.5e9)  # times the checkpoint, plus bytes
MOST_DISK = 1.05  # times the checkpoint
_SHARD_BYTES = 5e8


def _shape(layers: int, width: int, inner: int, vocab: int, tied: bool = False, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocab}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    return {"model_type": "llama", "max_position_embeddings": 8192, "tie_word_embeddings": tied} | sizes | heads | more


SHAPES = {
    "0.5B": _shape(24, 1024, 4096, 65_536),
    "1B": _shape(16, 2048, 8192, 128_256, tied=True),
    "3B": _shape(28, 3072, 8192, 128_256, tied=True),
    "8B": _shape(32, 4096, 14_336, 128_256),
    "mixture": _shape(12, 1024, 1024, 32_000, model_type="mixtral", num_local_experts=24),
}


class Usage(NamedTuple):
    peak: int  # bytes
    seconds: float
    cpu_seconds: float


def write_checkpoint(settings: dict[str, Any], folder: Path) -> None:
    """A shard at a time. A mixture's experts are saved apart, as real checkpoints have them."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.core_model_loading import revert_weight_conversion

    config = AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)

    shards: list[dict[str, torch.Tensor]] = [{}]
    for name, tensor in revert_weight_conversion(model, dict(model.named_parameters())).items():
        if sum(each.nbytes for each in shards[-1].values()) > _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor

    def random(shape: torch.Size) -> torch.Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16)
        limit = (3 / shape[-1]) ** 0.5  # so that a product keeps the size of its input
        return values.uniform_(-limit, limit) if len(shape) > 1 else values.uniform_(0.5, 1.5)

    torch.manual_seed(0)
    places = {}
    for index, shard in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        save_file({name: random(tensor.shape) for name, tensor in shard.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def measure(*arguments: object) -> Usage:
    """Runs Python with those arguments."""
    start = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{' '.join(map(str, arguments))} ended with status {child.returncode}")
    return Usage(usage.ru_maxrss * 1024, time.monotonic() - start, usage.ru_utime + usage.ru_stime)


def run(checkpoint: Path, bundle: Path, target: str, quantize: str | None) -> bool:
    """Prints the figures, and says whether they are within the bounds."""
    flags = ["--target", target]
    if quantize:
        flags += ["--quantize", quantize, "--max-loss", "100"]  # a random model's loss means nothing
    usages = {"export": measure("-m", "twostroke", "export", checkpoint, "-o", bundle, *flags)}
    if target == "cpu":
        generate = "import sys, twostroke; print(twostroke.load(sys.argv[1]).generate([5, 6, 7], max_new_tokens=16))"
        usages["generate"] = measure("-c", generate, bundle)

    size = sum(file.stat().st_size for file in checkpoint.glob("*.safetensors"))
    on_disk = sum(file.stat().st_size for file in bundle.iterdir())
    most_memory = MOST_MEMORY[0] * size + MOST_MEMORY[1]
    print(f"checkpoint {size / 1e9:6.2f} GB")
    print(f"bundle     {on_disk / 1e9:6.2f} GB, {on_disk / size:.3f} times the checkpoint (at most {MOST_DISK})")
    for name, usage in usages.items():
        print(
            f"{name:10} {usage.peak / 1e9:6.2f} GB at its peak, {usage.peak / size:.2f} times the checkpoint "
            f"(at most {most_memory / 1e9:.2f} GB), in {usage.seconds:.0f} s ({usage.cpu_seconds:.0f} s of CPU)"
        )
    return on_disk <= MOST_DISK * size and all(usage.peak <= most_memory for usage in usages.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"one of {', '.join(SHAPES)}, or a checkpoint's folder")
    parser.add_argument("--layers", type=int, help="in place of the shape's own number")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--work", type=Path, help="a folder on a disk, for files that are removed at the end")
    arguments = parser.parse_args()
    if arguments.model not in SHAPES and not Path(arguments.model).is_dir():
        parser.error(f"{arguments.model} is neither a shape nor a folder")

    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        checkpoint = Path(arguments.model)
        if arguments.model in SHAPES:
            checkpoint = Path(work, "checkpoint")
            settings = SHAPES[arguments.model] | ({"num_hidden_layers": arguments.layers} if arguments.layers else {})
            # In another process, because a child's peak starts at its parent's size.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(write_checkpoint, settings, checkpoint).result()
        return 0 if run(checkpoint, Path(work, "bundle"), arguments.target, arguments.quantize) else 1


if __name__ == "__main__":
    sys.exit(main())
