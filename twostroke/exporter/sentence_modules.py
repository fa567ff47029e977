"""Reads the sentence-transformers modules that follow the Transformer: their settings, weights and order."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, get_args

import msgspec

from twostroke.bundle.manifest import Activation, Count, Dense, LayerNorm, Normalize, Pooling, PoolingLayer
from twostroke.bundle.reference import Tensors
from twostroke.errors import TwostrokeError, UnsupportedModelError, summary
from twostroke.exporter.loading.files import find_file, read_tensors
from twostroke.exporter.settings_file import SettingsFile

# The names under which modules hand each other their outputs.
TOKEN_EMBEDDINGS = "token_embeddings"
SENTENCE_EMBEDDING = "sentence_embedding"
CAUSAL_LOGITS = "causal_logits"
SCORES = "scores"

_FOLLOWERS = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
_TORCH_MODULES = ("torch.nn", "torch.nn.modules", "torch.nn.modules.activation", "torch.nn.modules.linear")
_ACTIVATIONS: dict[str, Activation] = {
    f"{module}.{name}": name for module in _TORCH_MODULES for name in get_args(Activation)
}
_POOLING_FLAGS = {  # how older files name the modes, in the order in which their vectors are joined
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

_TokenId = Annotated[int, msgspec.Meta(ge=0)]


class Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: str
    name: str | int | None = None

    @property
    def class_name(self) -> str:
        """In full, unless it is one of the library's own."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class LogitScore(msgspec.Struct, frozen=True):
    """A score that is the logit of one next token, less that of another."""

    true_token_id: _TokenId
    false_token_id: _TokenId | None = None
    module_input_name: str = CAUSAL_LOGITS


@dataclass(frozen=True)
class Modules:
    """What they do to the Transformer's output."""

    pooling: Pooling | None = None
    weights: Tensors = field(default_factory=dict)  # of the pooling's layers
    include_prompt: bool = True
    logit_score: LogitScore | None = None


class _Wiring(msgspec.Struct):
    module_input_name: str = SENTENCE_EMBEDDING
    module_output_name: str | None = None


class _Dense(_Wiring, kw_only=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _LayerNorm(msgspec.Struct):
    dimension: Count


@dataclass(frozen=True)
class _Step:
    """One module, which reads one name and writes one."""

    reads: str
    writes: str
    action: Pooling | PoolingLayer | LogitScore
    weights: Tensors = field(default_factory=dict)
    include_prompt: bool = True


def activation_named(name: object, setting: str) -> Activation:
    """From the name of a class, which is never imported."""
    if str(name) not in _ACTIVATIONS:
        raise UnsupportedModelError(
            f"{setting} is {name}, and only torch.nn's {', '.join(get_args(Activation))} are supported. "
            "Save it with torch.nn.Identity, and apply your own to the answers"
        )
    return _ACTIVATIONS[str(name)]


def list_modules(model: str) -> list[Module]:
    """The first is the Transformer."""
    file = SettingsFile(model, "modules.json")
    modules = file.convert(file.content, list[Module])
    for module in modules:
        if PurePosixPath(module.path).is_absolute() or ".." in PurePosixPath(module.path).parts:
            raise file.damaged(f"the path {module.path} leads out of the model's folder")
    classes = [module.class_name for module in modules]
    if classes[:1] != ["Transformer"] or not set(classes[1:]) <= set(_FOLLOWERS):
        raise _refusal(model, classes, f"only a Transformer followed by any of {', '.join(_FOLLOWERS)} exports")
    names = [module.name for module in modules if module.name is not None]
    if len(set(names)) < len(names):  # sentence-transformers would drop one
        raise file.damaged("two modules have the same name")
    return modules


def read_modules(model: str, modules: list[Module], given: str, wanted: str) -> Modules:
    """Follows the names, from the one that the Transformer writes to the one that holds the answer."""
    classes = ["Transformer", *(module.class_name for module in modules)]
    paths: dict[str, list[_Step]] = {given: []}
    for number, module in enumerate(modules, 1):
        if module.class_name == "Dropout":
            continue
        step = _read_step(model, module, str(number))
        if step.reads in paths:
            paths[step.writes] = [*paths[step.reads], step]
        elif not isinstance(step.action, Normalize):  # which alone passes over an input that is not there
            raise _refusal(model, classes, f"nothing before its {module.class_name} writes {step.reads}")
    if wanted not in paths:
        raise _refusal(model, classes, f"none of them writes {wanted}")

    steps = paths[wanted]
    actions = [step.action for step in steps]
    if given == SCORES and not steps:
        return Modules()
    if given == CAUSAL_LOGITS and len(actions) == 1 and isinstance(actions[0], LogitScore):
        return Modules(logit_score=actions[0])
    layers = [action for action in actions if isinstance(action, PoolingLayer)]
    poolings = [action for action in actions if isinstance(action, Pooling)]
    if given != TOKEN_EMBEDDINGS or len(poolings) != 1 or len(layers) != len(actions) - 1:
        raise _refusal(model, classes, "only a classifier alone, one LogitScore, or layers around one Pooling export")
    place = actions.index(poolings[0])
    if any(isinstance(layer, Dense) and layer.activation.endswith("Softmax") for layer in layers[:place]):
        raise _refusal(model, classes, "a softmax before its Pooling would run across the texts of a batch")
    pooling = Pooling(poolings[0].modes, tuple(layers[:place]), tuple(layers[place:]), scores=wanted == SCORES)
    weights = {key: tensor for step in steps for key, tensor in step.weights.items()}
    return Modules(pooling, weights, steps[place].include_prompt)


def _read_step(model: str, module: Module, name: str) -> _Step:
    file = SettingsFile(model, module.path, "config.json")
    if module.class_name != "Normalize" and not file.settings():
        raise file.damaged("it is missing or empty")
    match module.class_name:
        case "Pooling":
            return _read_pooling(file)
        case "Dense":
            return _read_dense(file, model, module.path, name)
        case "LayerNorm":
            width = file.exactly(_LayerNorm).dimension
            weights = _read_weights(model, module.path, name, {"norm.weight": (width,), "norm.bias": (width,)})
            return _Step(SENTENCE_EMBEDDING, SENTENCE_EMBEDDING, LayerNorm(name, width), weights)
        case "LogitScore":
            score = file.exactly(LogitScore)
            return _Step(score.module_input_name, SCORES, score)
    wiring = file.exactly(_Wiring)
    return _Step(wiring.module_input_name, wiring.module_output_name or wiring.module_input_name, Normalize())


def _read_pooling(file: SettingsFile) -> _Step:
    settings = file.settings()
    known = {"embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt", *_POOLING_FLAGS}
    file.allow_only(settings, known)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    pooling = file.convert({"modes": [modes] if isinstance(modes, str) else modes}, Pooling)
    include_prompt = bool(settings.get("include_prompt", True))
    return _Step(TOKEN_EMBEDDINGS, SENTENCE_EMBEDDING, pooling, include_prompt=include_prompt)


def _read_dense(file: SettingsFile, model: str, folder: str, name: str) -> _Step:
    saved = file.exactly(_Dense)
    activation = activation_named(saved.activation_function, f"the activation_function of {folder} in {model}")
    dense = Dense(name, saved.in_features, saved.out_features, saved.bias, activation, saved.use_residual)
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (dense.outputs, dense.inputs)}
    if dense.bias:
        shapes["linear.bias"] = (dense.outputs,)
    if dense.residual and dense.inputs != dense.outputs:
        shapes["residual.weight"] = (dense.outputs, dense.inputs)
    weights = _read_weights(model, folder, name, shapes)
    return _Step(saved.module_input_name, saved.module_output_name or saved.module_input_name, dense, weights)


def _read_weights(model: str, folder: str, name: str, shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """In fp32, with `name` before each tensor's own. The file must hold these tensors and no others."""

    def damaged(cause: str) -> TwostrokeError:
        return TwostrokeError(f"cannot read the weights of {folder} in {model}: {cause}. Save the model again.")

    safe = find_file(model, str(PurePosixPath(folder, "model.safetensors")))
    path = safe or find_file(model, str(PurePosixPath(folder, "pytorch_model.bin")))
    if path is None:
        raise damaged("there is no model.safetensors or pytorch_model.bin")
    try:
        tensors = {key: tensor.detach().float() for key, tensor in read_tensors(path).items()}
    except Exception as error:  # whatever the file's reader raises
        raise damaged(summary(error) if safe else "the file is damaged, or holds more than tensors") from error
    found = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    if found != shapes:
        raise damaged(f"its config.json needs {shapes}, and the file holds {found!r:.200}")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise damaged("some are NaN or infinite")
    return {f"{name}.{key}": tensor.numpy().copy() for key, tensor in tensors.items()}


def _refusal(model: str, classes: list[str], cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{model} has the sentence-transformers modules {', '.join(classes) or '(none)'}, and {cause}. "
        "Wrap it in a torch module for export_module."
    )
