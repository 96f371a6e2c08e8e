"""Steer and read quantized language models inside llama.cpp's forward pass."""

# Each name is imported on use, so that nothing waits for llama.cpp or PyTorch in vain.
lazy from .api import apply, bake, export, load, rule
lazy from .backends.torch.backend import load_checkpoint
lazy from .core.errors import Error, SteeringWarning
lazy from .core.replies import Reply, Token, ToolCall
lazy from .core.sites import Site
lazy from .core.steering import Contrast, Gate, Monitor, Reading, Rule, Shift, When
lazy from .core.vector import Vector
lazy from .interpret.activations import save_activations
lazy from .interpret.features.analysis import active_features, differing_features, feature_vector, promoted_words
lazy from .interpret.features.sae import Sae
lazy from .interpret.lenses.fitting import fit_lens
lazy from .interpret.lenses.injection import InjectionDetector
lazy from .interpret.lenses.lens import Lens, look
lazy from .interpret.patching import patch
lazy from .interpret.probes.fitting import train_probe
lazy from .interpret.probes.monitoring import monitor
lazy from .interpret.probes.probe import Probe
lazy from .interpret.probes.scanning import choose, scan, scan_many, score
lazy from .interpret.words.geometry import Geometry
lazy from .library.lookup import find_probe
lazy from .model import Model, Stream
lazy from .training.calibration import calibrate
lazy from .training.lorra import train_lorra
lazy from .training.trainer import train

__all__ = [
    "Contrast",
    "Error",
    "Gate",
    "Geometry",
    "InjectionDetector",
    "Lens",
    "Model",
    "Monitor",
    "Probe",
    "Reading",
    "Reply",
    "Rule",
    "Sae",
    "Shift",
    "Site",
    "SteeringWarning",
    "Stream",
    "Token",
    "ToolCall",
    "Vector",
    "When",
    "active_features",
    "apply",
    "bake",
    "calibrate",
    "choose",
    "differing_features",
    "export",
    "feature_vector",
    "find_probe",
    "fit_lens",
    "load",
    "load_checkpoint",
    "look",
    "monitor",
    "patch",
    "promoted_words",
    "rule",
    "save_activations",
    "scan",
    "scan_many",
    "score",
    "train",
    "train_lorra",
    "train_probe",
]
