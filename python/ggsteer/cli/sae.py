"""List a sparse autoencoder's features on a text, and steer with one."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from ..contrast.datasets import load_examples
from ..core.errors import Error
from ..core.progress import note
from ..interpret.pictures import visible
from . import data_options, model_options, options
from .commands import add_actions
from .output import add_json, show, show_json, show_table
lazy from ..interpret.features.analysis import active_features, differing_features, feature_vector, promoted_words
lazy from ..interpret.features.sae import Sae
lazy from ..model import Model


def add_options(parser: ArgumentParser) -> None:
    actions = features, compare, vector = add_actions(
        parser, {"features": _features, "compare": _compare, "vector": _vector}
    )
    for action in actions:
        action.add_argument("sae", help="a folder of SAELens, sparsify or Gemma Scope; or user/repo/folder")
        action.add_argument("--layer", type=int, metavar="N", help="where neither the file nor its folder says")
    options.add_text(features)
    options.add_steering(features)
    data_options.add(compare)
    for action, count in [(features, 3), (compare, 10)]:
        action.add_argument("--top", type=int, default=count, metavar="N", help="features to list (%(default)s)")
        action.add_argument("--neuronpedia", metavar="MODEL/SOURCE", help="for links, where the file does not say")
        add_json(action)
    vector.add_argument("--feature", type=int, required=True, metavar="J", help="the feature's number")
    options.add_output(vector, "where to write the vector")
    for action in actions:
        model_options.add_model(action)


def _load(arguments: Namespace) -> Sae:
    return Sae.load(arguments.sae, arguments.layer, getattr(arguments, "neuronpedia", None))


def _about(model: Model, sae: Sae, features: list[int]) -> dict[int, dict[str, Any]]:
    return {n: {"promotes": words, "link": sae.link(n)} for n, words in promoted_words(model, sae, features).items()}


def _cells(about: dict[str, Any]) -> list[str]:
    return [", ".join(visible(word.strip() or word) for word in about["promotes"]), about["link"] or ""]


def _features(arguments: Namespace) -> None:
    """List the features that each token of a text activates, and the words that they promote.

    ggsteer sae features my-sae -p "The bridge crosses the bay." -hf openai-community/gpt2
    """
    sae, text = _load(arguments), options.prompt(arguments)
    with model_options.load_model(arguments) as model:
        prompt, steer = options.text_tokens(arguments, model, text), options.rules(arguments, model)
        tokens = active_features(model, sae, prompt, steer, top=arguments.top)
        about = _about(model, sae, sorted({feature for _, active in tokens for feature, _ in active}))
    if arguments.json:
        listed = [
            {"text": token, "features": [{"feature": n, "activation": value, **about[n]} for n, value in active]}
            for token, active in tokens
        ]
        show_json({"layer": sae.layer, "tokens": listed})
        return
    rows = [
        [visible(token) * (place == 0), str(n), f"{value:.3g}", *_cells(about[n])]
        for token, active in tokens
        for place, (n, value) in enumerate(active)
    ]
    show_table(["token", "feature", "activation", "promotes", ""], rows)


def _compare(arguments: Namespace) -> None:
    """Find the features that fire on one set of texts and not on another.

    ggsteer sae compare my-sae --data cooking.txt --against-data other.txt -hf openai-community/gpt2
    """
    if not arguments.data:
        raise Error("Give the texts with --data.")
    sae = _load(arguments)
    examples = load_examples(arguments.data, arguments.against_data, data_options.columns(arguments))
    with model_options.load_model(arguments) as model:
        sides = (list(map(model.tokenizer.as_prompt, side)) for side in (examples.positive, examples.negative))
        found = differing_features(model, sae, *sides, top=arguments.top)
        about = _about(model, sae, [each.feature for each in found])
    if arguments.json:
        show_json([asdict(each) | about[each.feature] for each in found])
    elif not found:
        show("No feature is stronger on the first set.")
    else:
        rows = [
            [str(f.feature), f"{f.effect:.1f}", f"{f.positive:.0%}", f"{f.negative:.0%}", *_cells(about[f.feature])]
            for f in found
        ]
        show_table(["feature", "effect", "fires on these", "on the others", "promotes", ""], rows)


def _vector(arguments: Namespace) -> None:
    """Turn a feature into a control vector. Given a model, its scale is calibrated.

    ggsteer sae vector my-sae --feature 1234 -hf openai-community/gpt2 -o feature.gguf
    ggsteer run --steer feature.gguf:prompt -p "I went to" -hf openai-community/gpt2
    """
    sae = _load(arguments)
    options.check_output(arguments.output, sae.file.tensors.path, arguments.model)
    model = model_options.load_model(arguments) if model_options.model_source(arguments) else None
    options.save(feature_vector(sae, arguments.feature, model), arguments.output)
    if model is None:
        note("Its scale is a guess from the file. Name the model, with -m or -hf, to have it calibrated.")
