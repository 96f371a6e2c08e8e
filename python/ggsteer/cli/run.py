"""Answer one prompt.

ggsteer run -p "Tell me about the ocean." --steer pirate
echo "Once upon a" | ggsteer run --raw --steer happy:-1 -n 32
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..core.progress import note
from . import model_options, options, watching
from .output import add_json, show, show_json


def add_options(parser: ArgumentParser) -> None:
    options.add_prompt(parser)
    add_json(parser)
    watching.add(parser)
    options.add_generation(parser)


def run(arguments: Namespace) -> None:
    prompt, sampling = options.prompt(arguments), options.sampling(arguments)
    with model_options.load_model(arguments) as model:
        watcher = watching.Watcher(arguments, model)
        stream = model.stream(
            prompt,
            options.steering(arguments, model),
            system=arguments.system_prompt,
            raw=arguments.raw or model.tokenizer.template is None,
            watch=watcher.readings,
            **sampling,
        )
        if arguments.json:
            list(stream)
            show_json(asdict(stream.reply))
        else:
            watcher.show(stream)
            show("")
            watcher.report(stream)
        reply = stream.reply
        if reply.finish == "length" and reply.prompt_tokens + len(reply.tokens) > model.context_length:
            note("The reply ends here because the context is full. Raise it with -c.")
