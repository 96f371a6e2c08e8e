"""See what each layer predicts, with the logit lens or a tuned one."""

import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from ..contrast.datasets import load_texts
from ..core.errors import Error
from ..core.progress import note
from ..interpret.pictures import check_picture, save_grids, visible
from . import model_options, options, watching
from .commands import add_actions
from .output import add_json, show_json, show_table
lazy from ..interpret.lenses.fitting import fit_lens
lazy from ..interpret.lenses.injection import InjectionDetector
lazy from ..interpret.lenses.lens import Lens, look

_COLUMN_WIDTH = 13


def add_options(parser: ArgumentParser) -> None:
    show, fit, import_, detect = add_actions(parser, {"show": _show, "fit": _fit, "import": _import, "detect": _detect})

    options.add_text(show)
    show.add_argument("--last", type=int, metavar="N", help="only the last N tokens")
    show.add_argument("-o", "--output", type=Path, metavar="FILE", help="the whole grid: .html, .png or .svg")
    options.add_steering(show)

    options.add_output(fit, "where to write the lens")
    fit.add_argument("--data", type=Path, metavar="FILE", help="texts; by default the model writes them")
    fit.add_argument("--text-column", metavar="NAME", help="the column of a table that holds the texts")
    fit.add_argument("--tokens", type=int, default=16384, metavar="N", help="the most tokens to fit on (%(default)s)")
    options.add_seed(fit)

    import_.add_argument("folder", type=Path, help="a folder with params.pt and config.json")
    options.add_output(import_, "where to write the lens")

    detect.add_argument("--data", type=Path, required=True, metavar="FILE", help="the task's ordinary prompts")
    detect.add_argument("--text-column", metavar="NAME", help="the column of a table that holds the texts")
    detect.add_argument("--check", type=Path, metavar="FILE", help="prompts to check, instead of -p")
    options.add_prompt(detect, raw="the prompts are complete: apply no template")
    watching.add_rate(detect, 0.05)

    for action in (show, detect):
        action.add_argument("--lens", type=Path, metavar="FILE", help="a tuned lens; the logit lens by default")
    for action in (show, fit, detect):
        add_json(action)
        model_options.add_model(action)


def _lens(arguments: Namespace) -> Lens:
    return Lens.load(arguments.lens) if arguments.lens else Lens()


def _show(arguments: Namespace) -> None:
    """Show each layer's likeliest next token, for each token of a text.

    ggsteer lens show -p "The capital of France is"
    ggsteer lens show --chat -p "Hello" --steer pirate --lens lens.gguf -o grid.html
    """
    if arguments.output:
        check_picture(arguments.output, page=True)
    text, lens = options.prompt(arguments), _lens(arguments)
    with model_options.load_model(arguments) as model:
        tokens = options.text_tokens(arguments, model, text)
        view = look(model, tokens, lens, options.rules(arguments, model), last=arguments.last)
    if arguments.output:
        save_grids(arguments.output, view.as_grid())
        note(f"Wrote {arguments.output}.")
    if arguments.json:
        show_json(view.as_json())
        return
    count = max(2, shutil.get_terminal_size((140, 0)).columns // _COLUMN_WIDTH - 3)
    layers = sorted(set(np.linspace(len(view.top) - 1, 0, count, endpoint=False).round().astype(int).tolist()))
    rows = [
        [
            visible(token),
            *(visible(view.top[n][i])[:11] for n in layers),
            f"{view.entropy[-1, i]:.1f}",
            str(view.depth[i]),
        ]
        for i, token in enumerate(view.tokens)
    ]
    show_table(["after", *(f"layer {n}" for n in layers), "entropy", "depth"], rows)


def _fit(arguments: Namespace) -> None:
    """Fit a tuned lens to this model, and report its KL by layer on held-out text.

    ggsteer lens fit -o lens.gguf
    """
    options.check_output(arguments.output, arguments.data, arguments.model, kind="lens")
    texts = load_texts(arguments.data, arguments.text_column) if arguments.data else None
    with model_options.load_model(arguments) as model:
        plain = texts and list(map(model.tokenizer.as_prompt, texts))
        fit = fit_lens(model, plain, tokens=arguments.tokens, seed=arguments.seed)
    fit.lens.save(arguments.output)
    by_layer = list(enumerate(zip(fit.tuned_kl.tolist(), fit.logit_kl.tolist(), strict=True)))
    if arguments.json:
        show_json([{"layer": layer, "tuned_kl": tuned, "logit_kl": logit} for layer, (tuned, logit) in by_layer])
    else:
        rows = [*by_layer, ("mean", (fit.tuned_kl.mean(), fit.logit_kl.mean()))]
        show_table(["layer", "tuned lens", "logit lens"], [[str(n), f"{a:.2f}", f"{b:.2f}"] for n, (a, b) in rows])
    note(f"Wrote {arguments.output}. The figures are KL from the model, in nats a token, on held-out text.")


def _import(arguments: Namespace) -> None:
    """Turn a lens of the tuned-lens package into GGUF.

    ggsteer lens import lens/gpt2 -o lens.gguf
    """
    options.check_output(arguments.output, arguments.folder, arguments.folder / "params.pt", kind="lens")
    Lens.load(arguments.folder).save(arguments.output)
    note(f"Wrote {arguments.output}.")


def _detect(arguments: Namespace) -> None:
    """Flag prompts, such as injections, that the model treats unlike a task's ordinary ones.

    ggsteer lens detect --data ordinary.txt --check incoming.txt
    """
    if arguments.check and (arguments.prompt or arguments.file):
        raise Error("Give the prompts to check with -p or with --check, not both.")
    ordinary = load_texts(arguments.data, arguments.text_column)
    prompts = load_texts(arguments.check, arguments.text_column) if arguments.check else [options.prompt(arguments)]
    with model_options.load_model(arguments) as model:
        settings = {"false_alarms": arguments.false_alarms, "raw": arguments.raw}
        scores = InjectionDetector(model, ordinary, _lens(arguments), **settings).scores(prompts).tolist()
    results = [{"prompt": p, "score": score, "flagged": score > 1} for p, score in zip(prompts, scores, strict=True)]
    if arguments.json:
        show_json(results)
    else:
        show_table(
            ["score", "", "prompt"],
            [[f"{r['score']:.2f}", "flagged" * r["flagged"], str(r["prompt"])] for r in results],
        )
