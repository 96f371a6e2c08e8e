"""The sparse autoencoders of SAELens, sparsify and Gemma Scope, described in one way."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from . import FileError
from .files import MIB, first_bytes
from .tensor_rows import TensorRows

WEIGHTS = ("sae_weights.safetensors", "sae.safetensors", "params.npz", "params.safetensors")
SETTINGS = ("cfg.json", "config.json")
MOST_FEATURES = 2**21
_ARCHITECTURES = ("standard", "gated", "jumprelu", "topk", "groupmax")
_NORMALISATIONS = ("none", "constant_norm_rescale", "layer_norm", "expected_average_only_in")
_EXTRAS = {"gated": ["b_gate", "b_mag", "r_mag"], "jumprelu": ["threshold"]}


@dataclass(frozen=True)
class SaeFile:
    tensors: TensorRows
    layer: int
    architecture: str
    encoder: str = "W_enc"  # [width, features]; sparsify's "encoder.weight" is the other way round
    encoder_bias: str = "b_enc"
    decoder: str = "W_dec"  # [features, width]
    k: int = 0
    subtracts_bias: bool = False  # the decoder's, from the input
    scales_by_decoder: bool = False
    normalisation: str = "none"
    centres: bool = False  # it was trained on TransformerLens's activations, whose mean is taken out
    model: str | None = None
    neuronpedia: str | None = None  # "model/source"

    @property
    def features(self) -> int:
        return self.tensors.shapes[self.decoder][0]

    @property
    def width(self) -> int:
        return self.tensors.shapes[self.decoder][1]

    @property
    def encoder_by_feature(self) -> bool:
        return self.encoder == "encoder.weight"


def read(path: Path, layer: int | None = None) -> SaeFile:
    """A folder, or its file of weights. `layer` is for one whose folders no longer say it."""
    if path.is_dir():
        found = [path / name for name in WEIGHTS if (path / name).exists()]
        if not found:
            inner = sorted({file.parent.name for name in WEIGHTS for file in path.glob(f"*/{name}")})
            raise FileError(
                f"{path} has none of {', '.join(WEIGHTS)}." + f" Name one of {', '.join(inner)}." * bool(inner)
            )
        path = found[0]
    elif path.name in SETTINGS:
        return read(path.parent, layer)
    tensors, path = TensorRows(path, "a sparse autoencoder"), path.absolute()
    try:
        config = _config(path)
        if "encoder.weight" in tensors.shapes:
            sae = _sparsify(tensors, config, path, layer)
        else:
            sae = (
                _saelens(tensors, config, path, layer)
                if "d_in" in config
                else _gemma_scope(tensors, config, path, layer)
            )
        _check(sae)
    except FileError as fault:
        raise FileError(f"Cannot use {path}. {fault}") from fault
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as fault:
        raise FileError(f"{path} or its configuration is incomplete or damaged: {fault!r}.") from fault
    return sae


def _config(weights: Path) -> dict[str, Any]:
    for path in (weights.with_name(name) for name in SETTINGS):
        if path.exists():
            first_bytes(path, "a configuration", MIB)
            return dict(json.loads(path.read_bytes()))
    if weights.name in WEIGHTS[:2]:
        raise FileError("Its cfg.json is missing, and the weights alone do not say how to encode.")
    return {}


def _saelens(tensors: TensorRows, config: dict[str, Any], path: Path, layer: int | None) -> SaeFile:
    about = config.get("metadata") or config
    architecture, k = config.get("architecture", "standard"), config.get("k", 0)
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if activation == "topk":
        architecture, k = "topk", config["activation_fn_kwargs"]["k"]
    elif activation != "relu":
        architecture = activation
    for name in ("scaling_factor", "finetuning_scaling_factor"):
        if name in tensors.shapes and (tensors.whole(name) != 1).any():
            raise FileError(f"It has a {name} other than 1, which is not supported.")
    normalisation = config.get("normalize_activations") or "none"
    model = about.get("model_name")
    # Before version 6 this setting lived in SAELens's registry. It changes nothing in a model with RMSNorm.
    centred_by_default = about is config and bool(re.match("gpt2|pythia", str(model).rpartition("/")[2]))
    site: Any = about.get("hook_name") or about.get("hook_point")
    known = "gpt2-small-saes-reformatted" in str(path).lower() and re.fullmatch(r"blocks\.(\d+)\.hook_resid_pre", site)
    return SaeFile(
        tensors,
        _layer(site, layer),
        architecture,
        encoder_bias="b_gate" if architecture == "gated" else "b_enc",
        k=k,
        subtracts_bias=config.get("apply_b_dec_to_input", True),
        scales_by_decoder=config.get("rescale_acts_by_decoder_norm", False),
        normalisation="expected_average_only_in" if normalisation is True else normalisation,
        centres=(about.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights", centred_by_default),
        model=model,
        neuronpedia=about.get("neuronpedia_id") or (f"gpt2-small/{known[1]}-res-jb" if known else None),
    )


def _sparsify(tensors: TensorRows, config: dict[str, Any], path: Path, layer: int | None) -> SaeFile:
    if config.get("transcode") or config.get("skip_connection"):
        raise FileError(
            "It is a transcoder, which maps one site to another rather than describing the residual stream."
        )
    names_a_site = re.fullmatch(r"(\w+\.)*((layers|h|blocks)\.\d+(\.\w+)*|embed_tokens|embed_in|wte)", path.parent.name)
    block = _layer(path.parent.name if names_a_site else None, layer)
    names = "encoder.weight", "encoder.bias", "W_dec"
    return SaeFile(tensors, block, config.get("activation", "topk"), *names, k=config["k"], subtracts_bias=True)


def _gemma_scope(tensors: TensorRows, config: dict[str, Any], path: Path, layer: int | None) -> SaeFile:
    place = "/".join(path.parts[-7:])
    if other := re.search(
        r"gemma-scope\S*?[-/](mlp|att|transcoder|crosscoder|clt|embedding)|/(mlp_out|attn_out)", place
    ):
        _refuse(other[1] or other[2])
    if config.get("hf_hook_point_out") not in (None, config.get("hf_hook_point_in")):
        _refuse("transcoder")
    numbered = re.findall(r"(?:^|/)layer_(\d+)", place)
    site = config.get("hf_hook_point_in") or (f"layers.{numbered[-1]}" if numbered else None)
    encoder, decoder = ("w_enc", "w_dec") if "w_enc" in tensors.shapes else ("W_enc", "W_dec")
    return SaeFile(tensors, _layer(site, layer), "jumprelu", encoder, "b_enc", decoder, model=config.get("model_name"))


def _layer(site: str | None, given: int | None) -> int:
    if site is None:
        if given is None:
            raise FileError("Neither it nor its folder says which layer it reads. Give --layer N, the block's number.")
        return given
    match = re.fullmatch(
        r"(?:\w+\.)*(?:layers|h|blocks)\.(\d{1,4})(?:\.output|\.hook_resid_post|(\.hook_resid_pre))?", site
    )
    if not match or (layer := int(match[1]) - bool(match[2])) < 0:
        _refuse(site)
    if given not in (None, layer):
        raise FileError(f"It reads {site}, which is layer {layer}, so --layer does not apply.")
    return layer


def _refuse(site: str) -> NoReturn:
    raise FileError(f"It reads {site!r}, and only the residual stream at a block's output can be read or steered.")


def _check(sae: SaeFile) -> None:
    for value, known in [(sae.architecture, _ARCHITECTURES), (sae.normalisation, _NORMALISATIONS)]:
        if value not in known:
            raise FileError(f"It uses {value!r}, which is not one of {', '.join(known)}.")
    features, width = sae.tensors.shapes[sae.decoder]
    if not (0 < features <= MOST_FEATURES and 0 < width <= 2**16):
        raise FileError(
            f"It has {features:,} features of width {width:,}; the limits are {MOST_FEATURES:,} and 65,536."
        )
    expected = dict.fromkeys([sae.encoder_bias, *_EXTRAS.get(sae.architecture, [])], (features,))
    encoder = (features, width) if sae.encoder_by_feature else (width, features)
    for name, shape in {**expected, "b_dec": (width,), sae.encoder: encoder}.items():
        if sae.tensors.shapes.get(name) != shape:
            raise FileError(
                f"Its {name} should be {list(shape)}, and is {list(sae.tensors.shapes.get(name, ())) or 'missing'}."
            )
    k_fits = isinstance(sae.k, int) and 0 < sae.k <= features and (sae.architecture == "topk" or features % sae.k == 0)
    if sae.architecture in ("topk", "groupmax") and not k_fits:
        raise FileError(f"Its k is {sae.k!r}, which does not fit its {features:,} features.")
