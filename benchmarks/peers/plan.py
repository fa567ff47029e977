"""What is timed: the models, their cells, and the settings that each engine may try."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.engines import CTranslate2, Engine, Genai, Transformers, Twostroke
from benchmarks.harness import GPT2, SMOLLM2
from benchmarks.llama_cpp_engine import LlamaCpp
from benchmarks.openvino_engine import OpenVino
from benchmarks.transformers_onnx import TransformersOnnx

OURS = "twostroke"
LLAMA_CPP = "llama.cpp"
OPENVINO = "OpenVINO"
GENAI = "onnxruntime-genai"
CTRANSLATE2 = "CTranslate2"
TRANSFORMERS = "transformers"
TRANSFORMERS_ONNX = "transformers' ONNX"
ENGINES: dict[str, type[Engine]] = {
    OURS: Twostroke,
    LLAMA_CPP: LlamaCpp,
    OPENVINO: OpenVino,
    GENAI: Genai,
    CTRANSLATE2: CTranslate2,
    TRANSFORMERS_ONNX: TransformersOnnx,
    TRANSFORMERS: Transformers,
}
PEERS = tuple(name for name in ENGINES if name != OURS)
PRECISIONS = ("fp32", "int8", "int4")


@dataclass(frozen=True)
class Cell:
    batch: int
    prompt: int
    new_tokens: int
    sampled: bool = False

    @property
    def name(self) -> str:
        return f"{self.batch}x{self.prompt}" + ("-top-p" if self.sampled else "")


@dataclass(frozen=True)
class Model:
    name: str
    hub_id: str
    stored: str  # the checkpoint's type, as llama.cpp names it


@dataclass(frozen=True)
class Entrant:
    """One engine with one setting."""

    engine: str
    setting: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    counts: bool = True  # False if it is less accurate than its row, and so is only shown

    @property
    def name(self) -> str:
        return f"{self.engine} {self.setting}".strip()


@dataclass(frozen=True)
class Contest:
    """Entrants that are loaded together, and take turns on the cells."""

    group: str  # what the command line calls it
    model: Model
    precision: str
    cells: tuple[Cell, ...]
    peers: tuple[str, ...]
    rounds: int = 3
    only: tuple[str, ...] = ()  # if given, the peers try no other settings than these

    @property
    def name(self) -> str:
        return f"{self.group}-{self.precision}"

    @property
    def entrants(self) -> list[Entrant]:
        engines = [name for name in (OURS, *self.peers) if self.precision in ENGINES[name].precisions]
        entrants = [entrant for name in engines for entrant in _settings(name, self.model.stored, self.precision)]
        return [each for each in entrants if not self.only or each.setting in ("", *self.only)]

    def convert(self, entrant: Entrant) -> Path | str:
        return ENGINES[entrant.engine].convert(self.model.hub_id, self.precision, **entrant.options)

    def load(self, entrant: Entrant) -> Engine:
        return ENGINES[entrant.engine](self.model.hub_id, self.precision, **entrant.options)


def _settings(engine: str, stored: str, precision: str) -> list[Entrant]:
    if engine == LLAMA_CPP:
        return _llama_cpp_settings(stored, precision)
    if engine == OPENVINO:
        return _openvino_settings(stored, precision)
    return [Entrant(engine)]


def _llama_cpp_settings(stored: str, precision: str) -> list[Entrant]:
    unquantized = ("F32",) if stored == "F32" else ("F16", "BF16")
    files = {"fp32": unquantized, "int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}[precision]
    attentions = {", flash": 1, "": 0}
    return [
        Entrant(LLAMA_CPP, weights + label, {"stored": stored, "weights": weights, "flash_attn_type": flash})
        for weights in files
        for label, flash in attentions.items()
    ]


def _openvino_settings(stored: str, precision: str) -> list[Entrant]:
    """By default it keeps its cache in 8 bits, and computes in bf16 if the CPU can."""
    in_fp32 = {"stored": stored, "INFERENCE_PRECISION_HINT": "f32"}
    if precision == "fp32":
        in_fp32["KV_CACHE_PRECISION"] = "f16"  # as llama.cpp's is
    defaults = Entrant(OPENVINO, "defaults", {"stored": stored}, counts=precision != "fp32")
    return [Entrant(OPENVINO, "f32", in_fp32), defaults]


_GPT2 = Model("GPT-2", GPT2, "F32")
_SMALL = Model("SmolLM2-135M", SMOLLM2, "BF16")
_LARGE = Model("SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "BF16")
_MIXTURE = Model("Granite-1B-A400M", "ibm-granite/granite-3.1-1b-a400m-instruct", "BF16")

# A batch gets enough new tokens that its first rows still decode when its last prompt is in.
_SMALL_CELLS = (Cell(1, 128, 32), Cell(1, 128, 16, sampled=True), Cell(8, 128, 20), Cell(1, 896, 16))
_LARGE_CELLS = (Cell(1, 128, 12), Cell(8, 32, 10))
_LONG_CELLS = (Cell(1, 8176, 16),)

# onnxruntime-genai has neither GPT-2 nor this mixture, and its fp32 copy of the 1.7B model does not fit in memory
# beside the others. CTranslate2 and transformers run the small models only, to save time.
_GPT2_PEERS = (LLAMA_CPP, OPENVINO, CTRANSLATE2, TRANSFORMERS_ONNX, TRANSFORMERS)
_SMALL_PEERS = (LLAMA_CPP, OPENVINO, GENAI, CTRANSLATE2, TRANSFORMERS)
_FAST_PEERS = (LLAMA_CPP, OPENVINO, GENAI)
_COUNTED = ("F16, flash", "F16", "BF16, flash", "BF16", "f32")  # beside a large model, memory holds no more

CONTESTS = (
    *(Contest("gpt2", _GPT2, each, _SMALL_CELLS, _GPT2_PEERS) for each in PRECISIONS),
    *(Contest("135m", _SMALL, each, _SMALL_CELLS, _SMALL_PEERS) for each in PRECISIONS),
    Contest("1.7b", _LARGE, "fp32", _LARGE_CELLS, (LLAMA_CPP, OPENVINO), only=_COUNTED),
    *(Contest("1.7b", _LARGE, each, _LARGE_CELLS, _FAST_PEERS) for each in ("int8", "int4")),
    Contest("moe", _MIXTURE, "fp32", _LARGE_CELLS, (LLAMA_CPP, OPENVINO), only=_COUNTED),
    # A prefill takes half a minute, so each peer runs it once, at the setting that prefills shorter prompts fastest.
    Contest("long", _SMALL, "fp32", _LONG_CELLS, _FAST_PEERS, rounds=1, only=("BF16, flash", "f32")),
    Contest("long", _SMALL, "int4", _LONG_CELLS, _FAST_PEERS, rounds=1, only=("Q4_0, flash", "defaults")),
)
