"""What the server was started with, and the parts that its routes share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..core.errors import Error, TooLong
from ..core.sampling import Sampling
from ..core.steering import Part
from ..library import recipes
from ..model import Model
from .catalogue import Catalogue
from .engine import Engine
from .metrics import Metrics

_MOST_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class Settings:
    aliases: Sequence[str] = ()
    tags: Sequence[str] = ()
    steer: Sequence[Part] = ()  # for a request that has none of its own
    presets: Mapping[str, Sequence[Part]] = field(default_factory=dict)
    sampling: Sampling = field(default_factory=Sampling)  # where a request gives no value
    ignored_fields: Collection[str] = ()
    key: str | None = None
    origins: Sequence[str] = ()
    queue: int = 64
    verbose: bool = False
    has_page: bool = True
    shows_slots: bool = True


class Service:
    def __init__(self, model: Model, catalogue: Catalogue, settings: Settings) -> None:
        if not 0 <= settings.queue <= 4096:
            raise Error(f"The queue holds 0 to 4,096 replies, not {settings.queue}.")
        self.model, self.catalogue, self.settings = model, catalogue, settings
        self.name = min(settings.aliases, default=model.info.name)  # as in llama-server
        own = ["default", model.info.name, *settings.aliases]
        catalogue.reserved = {name.casefold() for name in settings.presets}
        if shared := catalogue.reserved & {*catalogue.vectors, *recipes.files()}:
            raise Error(f"{min(shared)!r} is a dial's name. Give the preset another.")
        self.steering_by_name = {name.casefold(): None for name in own} | {
            name.casefold(): parts for name, parts in settings.presets.items()
        }
        if len(self.steering_by_name) < len({name.casefold() for name in own}) + len(settings.presets):
            raise Error("Each preset needs a name of its own, which is neither the model's nor `default`.")
        self.engine = Engine(model, settings.queue)
        self.metrics = Metrics(self.engine)

    def check_size(self, characters: int) -> None:
        """Spares tokenizing what cannot fit."""
        if characters > _MOST_CHARACTERS_A_TOKEN * (context := self.model.context_length):
            message = f"The prompt is far longer than the context of {context:,} tokens."
            raise TooLong(message, characters // _MOST_CHARACTERS_A_TOKEN, context)
