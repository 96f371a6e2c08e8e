"""From a sentence to an uncalibrated vector: a teacher writes examples, and `distill` or `quick` fits them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from ggsteer_convert import Array
from ggsteer_convert.extras import install_command

from ..backend import Backend, Reads
from ..errors import Error, is_installed, require_extra, warn
from ..progress import note
from ..runtime.model import Model
from ..runtime.tensors import Tensors, shard_names
from ..vector import Vector
from . import dictation, teacher
from .recipes import Recipe
from .teacher import GROUP, Exercise, Lesson
from .text_checks import echoes
lazy from ..pytorch import loading
lazy from ..pytorch.backend import TorchModel
lazy from ..pytorch.loading import load_twin
lazy from . import distill, quick

_FIRST_QUESTIONS = {"distill": 32, "quick": 20}
_CORRECTED_QUESTIONS = 20
_SPARE_BYTES = 3 * 2**30  # beyond the weights: activations and PyTorch itself


def from_sentence(
    model: Backend,
    recipe: Recipe,
    method: str | None,
    layers: list[int] | None,
    effort: float,
    seed: int,
    device: str | None,
    strict: bool = False,
) -> Vector:
    teacher.check_can_teach(model)
    method = _choose_method(model, method, device)
    layers = layers or list(range(1, model.shape.blocks))
    student = in_pytorch(model, device) if method == "distill" else None  # first, so that it fails early
    if recipe.written and not student:
        warn("quick is too coarse to learn the recipe's written answers. They need distill.")

    everyday = cycle(teacher.material()["questions"])
    own = cycle(recipe.questions) if recipe.questions else everyday
    questions = (next(source) for source in cycle([own, own, own, everyday]))
    fewest_groups = math.ceil(max(map(len, recipe.written.values()), default=1) / dictation.ANSWERS_IN_A_GROUP)

    def lessons(count: int, round_: int, pupil: Vector | None = None) -> list[Lesson]:
        asked = list(islice(questions, GROUP * max(fewest_groups, round(count * effort / GROUP))))
        return _lessons(model, recipe, teacher.exercises(recipe, asked, 2 * seed + round_, strict), pupil)

    first = lessons(_FIRST_QUESTIONS[method], 0)
    if student:
        sizes = _typical_sizes(model, first, layers)
        draft = distill.fit(student, first, layers, sizes, seed)
        note("In a second, last round, the teacher corrects the steered model.")
        corrections = lessons(_CORRECTED_QUESTIONS, 1, Vector(dict(zip(layers, draft, strict=True))))
        directions = distill.fit(student, corrections + first[: len(corrections)], layers, sizes, seed, draft)
    else:
        assert isinstance(model, Model)
        directions = quick.fit(model, first, layers)
    facts = replace(model.shape.facts(), method=method, sentence=recipe.sentence, against=recipe.against, seed=seed)
    return Vector(dict(zip(layers, directions, strict=True)), facts)


def _lessons(model: Backend, recipe: Recipe, exercises: Sequence[Exercise], pupil: Vector | None) -> list[Lesson]:
    """In the order of the exercises, in which the two signs take turns."""
    dictated = {
        sign: dictation.dictate(model, [each for each in exercises if each.sign == sign], answers)
        for sign, answers in recipe.written.items()
    }
    others = [each for each in exercises if each.sign not in dictated]
    taught = iter(teacher.teach(model, others, pupil) if others else ())
    return [next(dictated.get(each.sign, taught)) for each in exercises]


def recites(model: Backend, vector: Vector, sentence: str) -> bool:
    """Whether it makes the model say its sentence rather than act on it."""
    questions = teacher.material()["questions"][-16:]  # not calibration's, on which the dose was chosen to hide it
    replies = model.greedy(list(map(model.tokenizer.encode_chat, questions)), vector, 32)
    return sum(echoes(model.tokenizer.spoken(reply), sentence) for reply in replies) > len(questions) / 8


def _choose_method(model: Backend, method: str | None, device: str | None) -> str:
    if method not in (None, *_FIRST_QUESTIONS):
        raise Error(f"A sentence is trained by distill or quick, not {method!r}, which needs a data set.")
    if method == "quick" and not isinstance(model, Model):
        raise Error("quick runs in llama.cpp. With a checkpoint, use distill.")
    if method == "distill":
        require_extra("train", "distill")
    if method:
        return method
    obstacle = _obstacle(model, device) if isinstance(model, Model) else None
    note(
        f"Training by quick: {obstacle}." if obstacle else "Training by distill: PyTorch knows this model and has room."
    )
    return "quick" if obstacle else "distill"


def _obstacle(model: Model, device: str | None) -> str | None:
    """Why distill cannot run, if it cannot."""
    if not is_installed("train"):
        return f"distill, which is stronger, needs PyTorch ({install_command('train')})"
    if model.weights.adapters.chosen:
        return "distill cannot use a LoRA adapter"
    if model.checkpoint is None and len(shard_names(str(model.weights.path))) > 1:
        return "transformers cannot load a split GGUF"
    if model.checkpoint is None and not loading.reads_gguf(model.shape.architecture):
        return f"transformers cannot load a {model.shape.architecture!r} GGUF"
    chosen = loading.choose_device(None if device == "auto" else device)
    needed = model.weights.parameters * loading.fastest_dtype(chosen).itemsize + _SPARE_BYTES
    if model.checkpoint is None and chosen.type == "cpu":
        needed += 4 * model.weights.parameters  # transformers unpacks a GGUF to float32 first
    free = loading.free_memory(chosen)
    if needed > free and device != "auto":
        return f"distill needs {needed / 2**30:.0f} GiB on the {chosen.type}, and {free / 2**30:.0f} are free"
    return None


def in_pytorch(model: Backend, device: str | None) -> TorchModel:
    if isinstance(model, TorchModel):
        return model
    assert isinstance(model, Model)
    if model.weights.adapters.chosen:
        raise Error("PyTorch's copy of the model would lack its LoRA adapter. Leave out --lora, or use --method quick.")
    path = model.weights.path
    return TorchModel(load_twin(path, model.checkpoint, device, Tensors(path).read), model.tokenizer, model.shape.name)


def _typical_sizes(model: Backend, lessons: Sequence[Lesson], layers: list[int]) -> Array:
    """Of one unit of each layer's output, in a reply."""
    texts = [[*lesson.prompt, *lesson.reply[:16]] for lesson in lessons[:GROUP]]
    replies = Reads.spans([len(lesson.prompt) for lesson in lessons[:GROUP]], list(map(len, texts)), 0)
    hidden = model.capture(texts, replies.apart(), layers)
    return np.median(np.sqrt((hidden**2).mean(-1)), axis=0)
