"""What a bundle says about itself, and the checks made on opening one."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec

from twostroke.bundle import format_1, names
from twostroke.bundle.targets import TARGETS, Target, TargetName
from twostroke.errors import BundleError

FORMAT = "twostroke"
FORMAT_VERSION = 2

DType = Literal["fp32", "fp16", "bf16"]
StateKind = Literal["paged", "slot"]  # an entry for each token, or one for each sequence
Scheme = Literal["int8", "int4"]
Head = Literal["sequence", "token", "span"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal[  # by its name in torch.nn, with its default arguments
    "Identity",
    "Sigmoid",
    "LogSigmoid",
    "Softmax",
    "LogSoftmax",
    "Tanh",
    "ReLU",
    "LeakyReLU",
    "ELU",
    "GELU",
    "SiLU",
    "Mish",
    "Softplus",
]
Count = Annotated[int, msgspec.Meta(ge=1)]
T = TypeVar("T")
Size = TypeVar("Size", int, str)  # of an axis, or its name


class AttentionLayer(msgspec.Struct, frozen=True):
    """One attention node."""

    heads: Count
    kv_heads: Count
    head_size: Count
    scale: float
    window: Count | None = None  # how many keys a token sees, its own included
    softcap: float | None = None
    causal: bool = True
    sinks: bool = False  # whether each head has a learned score that joins its softmax, with no value


class StateTensor(msgspec.Struct, frozen=True):
    """What a decoder's graphs carry from one step to the next, such as one layer's cached keys."""

    input: str
    output: str  # the input with the step's tokens written in
    layer: int  # its owner's index in `layers`, or for slot state among the recurrent nodes
    kind: StateKind
    dtype: DType
    entry: tuple[Count, ...]  # the shape of what it keeps for one token, or for one sequence
    window: Count | None = None  # if set, only so many of the last tokens are read, through the window's page table

    @property
    def entry_size(self) -> int:
        return math.prod(self.entry)

    @property
    def entry_bytes(self) -> int:
        return self.entry_size * (4 if self.dtype == "fp32" else 2)

    def paged_shape(self, pages: Size, page_size: int) -> tuple[Size | int, ...]:
        """Of a paged tensor, in graphs that take a page table."""
        return (pages, page_size, *self.entry)

    def dense_shape(self, sequences: Size, capacity: Size) -> tuple[Size | int, ...]:
        """Of a paged tensor, in graphs that take each sequence's tokens as one page."""
        heads, head_size = self.entry
        return (sequences, heads, capacity, head_size)

    def slot_shape(self, slots: Size) -> tuple[Size | int, ...]:
        return (slots, *self.entry)


class Dense(msgspec.Struct, frozen=True, tag=True):
    """activation(linear(x)). A residual adds x, which goes through a matrix of its own if the widths differ."""

    name: str  # what its tensors' names start with, in the file of pooling weights
    inputs: Count
    outputs: Count
    bias: bool
    activation: Activation
    residual: bool


class LayerNorm(msgspec.Struct, frozen=True, tag=True):
    name: str  # as Dense's
    width: Count


class Normalize(msgspec.Struct, frozen=True, tag=True):
    """Scales a vector to length 1."""


PoolingLayer = Dense | LayerNorm | Normalize


class Pooling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a sentence-transformers model makes one vector of a text."""

    modes: Annotated[tuple[PoolingMode, ...], msgspec.Meta(min_length=1)]  # their vectors are joined
    before: tuple[PoolingLayer, ...] = ()  # on each token's vector
    after: tuple[PoolingLayer, ...] = ()  # on the joined vector
    width: Count | None = None  # it cuts the vector to this many numbers
    scores: bool = False  # the vector is a cross-encoder's scores, and no embedding


class SavedPrompt(msgspec.Struct, frozen=True):
    text: str  # goes before a text, or before the first of a pair
    unpooled: int  # how many of the first tokens pooling then leaves out


class ChatFormat(msgspec.Struct, frozen=True):
    """How an encoder's inputs go through its chat template."""

    templates: dict[str, str] = {}
    special_tokens: dict[str, str] = {}
    arguments: dict[str, Any] = {}  # apply_chat_template's
    in_parts: bool = False  # whether a text becomes a list of one text part
    keeps_suffix: bool = True  # whether a chat that is cut still ends with what the template writes last
    in_encode: bool = True  # whether `encode` puts texts and pairs through it too
    refusals: dict[Literal["text", "pair", "chat"], str] = {}  # why it cannot take that kind of input


class Recipe(msgspec.Struct, frozen=True):
    """What sentence-transformers does around the model, and so what `embed` and `predict` do."""

    length: Count  # a text is cut to this many tokens
    encode_cuts: bool = False  # whether `encode` does that too, unasked
    prompts: dict[str, SavedPrompt] = {}
    default_prompt_name: str | None = None
    lowercase: bool = False  # before tokenizing. Export leaves it off, and makes it part of the tokenizer.
    activation: Activation = "Identity"  # of `predict`'s scores
    refusal: str | None = None  # why `embed` and `predict` cannot give sentence-transformers' answer, if they cannot
    default_pooling: PoolingMode = "mean"  # for `embed`, if the model names none
    chat: ChatFormat | None = None  # set if inputs go through the chat template


class Encoding(msgspec.Struct, frozen=True):
    head: Head | None
    labels: tuple[str, ...]
    token_types: int  # 0 if the graph takes none
    padding_position: int | None  # see packing.positions
    pooling: Pooling | None
    truncation_side: Literal["left", "right"]
    recipe: Recipe

    @property
    def scores(self) -> bool:
        """Whether it gives each input a score for each label."""
        return self.head == "sequence" or (self.pooling is not None and self.pooling.scores)


class TensorSpec(msgspec.Struct, frozen=True):
    dtype: Literal["float32", "int64", "int32", "int16", "int8", "uint8", "bool"]
    shape: tuple[int | str, ...]


class Axis(msgspec.Struct, frozen=True):
    """A size of a module's inputs that may vary."""

    least: Count
    most: Count | None
    example: Count


class Stretch(msgspec.Struct, frozen=True):
    """The mean loss over some positions, of which `last` is one."""

    first: int
    last: int
    loss: float


class Quantization(msgspec.Struct, frozen=True):
    scheme: Scheme
    size_ratio: float  # the weights' bytes, over those of the same weights in fp32
    loss: float  # on held-out text: the mean KL from torch, or for an encoder the mean cosine distance
    perplexity_ratio: float | None
    # On the reference's sequences, at export. Parity holds the bundle to these.
    max_rel_error: float
    mean_rel_error: float
    worst_stretch: Stretch | None = None  # of 128 tokens. None in a bundle from before it was measured.
    error_by_output: dict[str, float] = {}  # the largest relative error of each. Empty in an older bundle.
    has_router: bool = False  # whether rounding can flip a choice that the graph makes, as of a mixture's experts


class TextSettings(msgspec.Struct, frozen=True):
    """What a transformers tokenizer does beyond its tokenizer.json."""

    tokenizer_class: str = ""
    replaces_sources: bool = False  # export was given another tokenizer than the model's own
    split_special_tokens: bool = False
    clean_up_spaces: bool = False
    chat_control_tokens: tuple[str, ...] | None = None  # None: the added tokens that the chat template writes
    refused_tokens: tuple[str, ...] = ()  # the class has code of its own for a text that holds one


class Header(msgspec.Struct, frozen=True, kw_only=True):
    """The fields that every version of the format has."""

    format: str
    format_version: int
    files: dict[str, int] = {}  # size in bytes, by name


class _AnyTask(Header, frozen=True, kw_only=True, tag_field="task"):
    """Each task's manifest is a subclass. The file's `task` says which."""

    graphs: ClassVar[tuple[str, ...]] = (names.MODEL,)

    model_type: str
    target: TargetName
    dtype: DType
    sha256: dict[str, str] = {}  # by file name
    versions: dict[str, str]
    quantization: Quantization | None = None

    @property
    def task(self) -> str:
        return str(self.__struct_config__.tag)


class TransformerManifest(_AnyTask, frozen=True, kw_only=True):
    """What a decoder and an encoder have in common."""

    hub_id: str | None = None  # if that is where the model came from
    vocab_size: Count
    max_length: Count
    max_length_reason: str | None = None  # set when max_length is less than the model's config claims
    layers: tuple[AttentionLayer, ...]
    text: TextSettings = TextSettings()


class DecoderManifest(TransformerManifest, frozen=True, kw_only=True, tag="generation"):
    graphs: ClassVar[tuple[str, ...]] = (names.PREFILL, names.DECODE)

    state: tuple[StateTensor, ...]
    page_size: Count | None  # None: a dense cache
    chat_templates: dict[str, str]
    special_tokens: dict[str, str]
    refused_token: int | None = None  # a padding token that the model's positions skip, and the graphs' do not
    cpu_cache_bits: Literal[16, 32] = 32  # of the CPU kernels' KV cache. 16 only if the loss was measured with it.

    def state_of_kind(self, kind: StateKind) -> list[StateTensor]:
        return [tensor for tensor in self.state if tensor.kind == kind]


class EncoderManifest(TransformerManifest, frozen=True, kw_only=True, tag="encoding"):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    encoding: Encoding


class ModuleManifest(_AnyTask, frozen=True, kw_only=True, tag="module"):
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    axes: dict[str, Axis]


Manifest = DecoderManifest | EncoderManifest | ModuleManifest
StatelessManifest = EncoderManifest | ModuleManifest  # one graph, with named inputs and outputs
M = TypeVar("M", bound=_AnyTask)


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    held: dict[str, Path] = field(default_factory=dict, compare=False)  # its open files; see integrity.pinned

    @staticmethod
    def locate(path: str | os.PathLike[str]) -> Path:
        try:
            folder = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's raises on an unknown user)
            if not folder.is_dir():
                problem = "is not a folder" if folder.exists() else "does not exist"
                raise BundleError(f"{folder} {problem}. Give the folder that `twostroke export` wrote.")
        except (OSError, TypeError) as error:
            raise BundleError(f"cannot open the bundle: {error}.") from error
        return folder

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        folder = cls.locate(path)
        return cls.read(folder, folder)

    @classmethod
    def read(cls, folder: Path, source: Path) -> "Bundle":
        """`source` is the folder by another name, which messages do not show."""
        header = read_header(folder, source)
        if header.format_version > FORMAT_VERSION:
            raise BundleError(
                f"{folder} has bundle format version {header.format_version}, which is newer than this release "
                f"reads ({FORMAT_VERSION}). Upgrade twostroke."
            )
        manifest = _read_manifest(source / names.MANIFEST, header, folder / names.MANIFEST)
        for name, size in manifest.files.items():
            _check_size(source / name, size, folder / name)
        return cls(folder, manifest)

    @property
    def target(self) -> Target:
        return TARGETS[self.manifest.target]

    def manifest_as(self, kind: type[M]) -> M:
        """For code that runs only once the task is known."""
        assert isinstance(self.manifest, kind)
        return self.manifest

    def file(self, name: str) -> Path:
        """Where to read one of its files."""
        return self.held.get(name, self.path / name)

    def generation_config(self) -> dict[str, Any]:
        return read_json(self.file(names.GENERATION_CONFIG), dict[str, Any], self.path / names.GENERATION_CONFIG)


def read_header(folder: Path, source: Path | None = None) -> Header:
    """Raises BundleError unless the folder is a bundle, of any version."""
    file = (source or folder) / names.MANIFEST
    remedy = "Make one with `twostroke export`."
    try:
        exists = file.is_file()
    except OSError as error:
        raise BundleError(f"cannot open {folder}: {error.strerror}.") from error
    if not exists:
        raise BundleError(f"{folder} is not a twostroke bundle: it has no {names.MANIFEST}. {remedy}")
    fields = read_json(file, object, folder / names.MANIFEST)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a twostroke bundle: its {names.MANIFEST} is another tool's. {remedy}")
    return read_json(file, Header, folder / names.MANIFEST)


def _read_manifest(file: Path, header: Header, shown: Path) -> Manifest:
    fields = read_json(file, dict[str, Any], shown)
    try:
        if header.format_version == 1:
            fields = format_1.migrate(fields)
        manifest: Manifest = msgspec.convert(fields, Manifest)
    except msgspec.ValidationError as error:
        raise damaged(shown, str(error)) from error
    return manifest


def write_json(file: Path, value: object) -> None:
    file.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def damaged(file: Path, cause: str) -> BundleError:
    return BundleError(f"cannot read {file}: {cause}. Copy the bundle again, or export it again.")


def read_json(file: Path, shape: type[T], shown: Path) -> T:
    try:
        return msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=shape)
    except OSError as error:
        raise damaged(shown, str(error.strerror)) from error
    except (UnicodeDecodeError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(shown, str(error)) from error


def _check_size(file: Path, size: int, shown: Path) -> None:
    try:
        found = file.stat().st_size
    except (OSError, ValueError) as error:
        raise damaged(shown, "it is missing") from error
    if found != size:
        fault = "truncated" if found < size else "changed"
        raise damaged(shown, f"it was {fault}, to {found:,} bytes from {size:,}")
