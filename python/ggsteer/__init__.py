"""Steer and read quantized language models inside llama.cpp's forward pass."""

# Each name is imported on use, so that nothing waits for llama.cpp or PyTorch in vain.
lazy from .api import apply, bake, load, rule
lazy from .errors import Error, SteeringWarning
lazy from .lookup import find_probe
lazy from .pytorch.backend import load_checkpoint
lazy from .reading.features import active_features, differing_features, feature_vector, promoted_words
lazy from .reading.injection import InjectionDetector
lazy from .reading.lens import Lens, look
lazy from .reading.lens_fitting import fit_lens
lazy from .reading.monitoring import monitor
lazy from .reading.probe import Probe
lazy from .reading.probe_training import train_probe
lazy from .reading.sae import Sae
lazy from .reading.scanning import choose, scan, scan_many, score
lazy from .reading.words import Geometry
lazy from .runtime.generation import Reply, Stream, Token
lazy from .runtime.model import Model
lazy from .steering import Contrast, Gate, Monitor, Reading, Rule, Shift, When
lazy from .training.calibration import calibrate
lazy from .training.lorra import train_lorra
lazy from .training.trainer import train
lazy from .vector import Vector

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
    "SteeringWarning",
    "Stream",
    "Token",
    "Vector",
    "When",
    "active_features",
    "apply",
    "bake",
    "calibrate",
    "choose",
    "differing_features",
    "feature_vector",
    "find_probe",
    "fit_lens",
    "load",
    "load_checkpoint",
    "look",
    "monitor",
    "promoted_words",
    "rule",
    "scan",
    "scan_many",
    "score",
    "train",
    "train_lorra",
    "train_probe",
]
