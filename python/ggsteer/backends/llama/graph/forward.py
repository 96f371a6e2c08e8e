"""A GGUF model as a differentiable function."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ggsteer_convert.lora import Adapter

from ....core.errors import Error
from ....core.files import file_errors
from ....core.prefix_tree import PrefixTree
from ....core.prompts import Tokens
from ....core.sites import Site
from ...capture import Reads
from ...differentiable import Differentiable, Hook, Writer
from ...interface import Backend
from ...torch_devices import choose_device, free_memory
from ..batch import Rows
from ..model_files import release_pages
from ..weights import Weights
from . import sites
from .matrices import Matrices
from .nodes import Graph, Node
from .parsing import PLACEHOLDER
from .recording import record
from .replay import Hooks, Replay, multiplied_weights

_HOST_ACTIVATIONS = 0.7 * 2**30  # bytes that one pass keeps for its backward pass, at most
_RECORDINGS = 16  # kept, since a fit comes back to its batches
# llama.cpp rounds activations to 8 bits before it multiplies them with quantized weights, and its cache to 16.
_MOST_ERROR = {True: 0.25, False: 0.1}  # by whether the model is quantized


class GraphForward(Differentiable):
    """Has its own mapping of the model's file, with the adapters that `loaded` has now."""

    def __init__(self, model: Backend, loaded: Weights, device: str | None) -> None:
        chosen = choose_device(None if device == "auto" else device)
        super().__init__(model.info, model.context_length, loaded.vocabulary_size, chosen)
        self._weights = Weights.load(loaded.files.paths(), as_stored=True)
        self._lora = list(loaded.adapters.chosen)
        self._weights.adapters.choose(self._lora)
        if self._weights.adapters.scales != loaded.adapters.scales:
            raise Error("An adapter's file has changed since the model loaded it. Give it to `adapt` again.")
        self._shares_prefixes = not loaded.is_recurrent
        self._recordings: dict[object, tuple[Graph, Tensor]] = {}
        self._places: WeakKeyDictionary[Graph, dict[Site, tuple[Node, tuple[int, ...]]]] = WeakKeyDictionary()

        tokens = np.random.default_rng(0).integers(min(self.vocabulary_size, 1000), size=(3, 8)).tolist()
        prompts, replies = [tokens[0], tokens[0][:5]], tokens[1:]
        graph, _ = self._recorded(prompts, replies, all_outputs=False)
        self.layers = sorted(graph.blocks)
        self._multiplied = multiplied_weights(graph.needed_for([graph.logits]))
        self._matrices = Matrices(self._multiplied, self.device, self._weights)
        self.error = self._error(model, prompts, replies)
        """The distance from llama.cpp's logits on a short batch, as a share of their spread."""
        if not self.error <= _MOST_ERROR[any(not each.is_exact for each in self._multiplied)]:
            raise self._refusal(f"on the {self.device.type}, its logits differ from llama.cpp's by {self.error:.0%}")

    def settle(self) -> None:
        release_pages(self._weights.files.paths())

    def adaptable(self) -> dict[str, tuple[int, int]]:
        matrices = {
            each.name: (each.shape[2], each.shape[3])
            for each in self._multiplied
            if each.name.startswith("blk.") and each.name.endswith(".weight") and each.shape[:2] == (1, 1)
        }
        self.attach(matrices, 1, 1.0)
        graph, _ = self._recorded([[0]], [[0]], all_outputs=False)
        applied = {node.detail for node in graph.needed_for([graph.logits]) if node.op == "PARAMETER"}
        self._weights.adapters.choose(self._lora)
        self._recordings.clear()
        self.parameters = {}
        return {name: shape for name, shape in matrices.items() if f"{name}.lora_a" in applied}

    @file_errors()
    def attach(self, matrices: Mapping[str, tuple[int, int]], rank: int, alpha: float) -> None:
        shapes = {name: [(rank, inputs), (outputs, rank)] for name, (outputs, inputs) in matrices.items()}
        placeholders = {
            name: (np.full(down, PLACEHOLDER), np.full(up, PLACEHOLDER)) for name, (down, up) in shapes.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "adapter.gguf")
            Adapter(self.info.architecture, alpha, placeholders, {}).save(file)
            self._weights.adapters.choose([*self._lora, (file, 1.0)])
        self._recordings.clear()
        self.parameters = {
            f"{name}.lora_{side}": torch.zeros(shape, device=self.device, requires_grad=True)
            for name, pair in shapes.items()
            for side, shape in zip("ab", pair, strict=True)
        }

    def writers(self, adaptable: bool) -> list[Writer]:
        found = list(sites.writers(self._recorded_apart([[0, 0]]), self.info.blocks))
        if not adaptable:
            return found
        names = self.adaptable().keys()
        return [each for each in found if {each.matrix, *each.readers} <= names]

    def around(self, tokens: Tokens, writers: Sequence[Writer], add: Mapping[int, Tensor]) -> list[list[Tensor]]:
        graph = self._recorded_apart([tokens])
        nodes = [sites.around(graph, writer) for writer in writers]
        wanted = [node for each in nodes for node in each]
        rows = {
            node: v.reshape(len(tokens), -1) for node, v in zip(wanted, self._replay(graph, wanted, add), strict=True)
        }
        return [[rows[node] for node in each] for each in nodes]

    def times(self, matrix: str, x: Tensor) -> Tensor:
        return self._matrices.times(next(each for each in self._multiplied if each.name == matrix), x[None])[0].float()

    def _logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], add: Mapping[int, Tensor]) -> Tensor:
        graph, rows = self._recorded(prompts, replies, all_outputs=False)
        self._check_shown(list(add))
        (logits,) = self._replay(graph, [graph.logits], add)
        logits = logits.flatten(0, 2)
        return logits if rows.equal(torch.arange(len(logits))) else logits.index_select(0, rows.to(self.device))

    def _hidden(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], layers: Sequence[int]) -> Tensor:
        graph, rows = self._recorded(prompts, replies, all_outputs=True)  # or the last blocks would drop rows
        self._check_shown(layers)
        outputs = self._replay(graph, [graph.blocks[layer] for layer in layers], {})
        tokens = math.prod(graph.logits.shape[:3])
        return torch.stack([_by_token(output, tokens)[rows.to(self.device)] for output in outputs], 1)

    def _hooked(
        self,
        texts: Sequence[Tokens],
        add: Mapping[int, Tensor],
        hooks: Mapping[Site, Hook],
        known: Mapping[Site, Tensor],
        read: Sequence[Site] | None,
    ) -> list[Tensor]:
        graph, outer = self._recorded_apart(texts), (len(texts), len(texts[0]))
        self._check_shown(list(add))
        places = {site: self._located(graph, site) for site in {*hooks, *known, *(read or ())}}

        def by_token(site: Site, value: Tensor) -> Tensor:
            return value.reshape(*outer, *places[site][1])

        def hooked(site: Site) -> Hook:
            return lambda value: hooks[site](by_token(site, value)).reshape(value.shape)

        results = [graph.logits] if read is None else [places[site][0] for site in read]
        given = {places[site][0]: value.reshape(places[site][0].shape) for site, value in known.items()}
        values = self._replay(graph, results, add, {places[site][0]: hooked(site) for site in hooks}, given)
        return [values[0].reshape(*outer, -1)] if read is None else list(map(by_token, read, values, strict=True))

    def _located(self, graph: Graph, site: Site) -> tuple[Node, tuple[int, ...]]:
        if site not in (places := self._places.setdefault(graph, {})):
            places[site] = sites.locate(graph, site)
        return places[site]

    def _replay(
        self,
        graph: Graph,
        results: list[Node],
        add: Mapping[int, Tensor],
        hooks: Hooks | None = None,
        known: Mapping[Node, Tensor] | None = None,
    ) -> list[Tensor]:
        free = free_memory(self.device)
        budget = min(_HOST_ACTIVATIONS, free / 4) if self.device.type == "cpu" else free / 3
        nodes = graph.needed_for(results, known or {})
        supplied: dict[object, Tensor] = dict([*add.items(), *self.parameters.items()])
        given = {
            node: supplied[node.detail].reshape(node.shape)
            for node in nodes
            if node.op == "PARAMETER" and node.detail in supplied
        }
        try:
            return Replay(self._matrices, self.device, budget, hooks or {}).run(
                nodes, results, {**given, **(known or {})}
            )
        except NotImplementedError as fault:
            raise self._refusal(f"its graph uses the operation {fault}, for which ggsteer has no gradient") from fault

    def _recorded(
        self, prompts: Sequence[Tokens], replies: Sequence[Tokens], all_outputs: bool
    ) -> tuple[Graph, Tensor]:
        """The graph, and which of its output rows each prompt's last token and each reply's tokens are."""
        key = all_outputs, *map(tuple, prompts), *map(tuple, replies)
        return self._remembered(key, lambda: self._record(prompts, replies, all_outputs))

    def _recorded_apart(self, texts: Sequence[Tokens]) -> Graph:
        """With a row for each token of each text, in order, even where they begin alike."""

        def record_apart() -> tuple[Graph, Tensor]:
            rows = Rows()
            for sequence, text in enumerate(texts):
                rows.add(text, 0, sequence)
            if not (graph := record(self._weights, rows)):
                raise self._refusal("llama.cpp does not evaluate a batch of it as one graph")
            return graph, torch.arange(len(rows.tokens))

        return self._remembered(tuple(map(tuple, texts)), record_apart)[0]

    def _remembered(self, key: object, make: Callable[[], tuple[Graph, Tensor]]) -> tuple[Graph, Tensor]:
        if key not in self._recordings:
            if len(self._recordings) == _RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[key] = make()
        return self._recordings[key]

    def _record(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], all_outputs: bool) -> tuple[Graph, Tensor]:
        texts = [[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)]
        if not self._shares_prefixes:  # llama.cpp keeps such a model's sequences together only if they are equally long
            longest = max(map(len, texts))
            texts = [text + [0] * (longest - len(text)) for text in texts]
        tree = PrefixTree(texts, self._shares_prefixes)
        (batch,) = tree.batches(tree.size, len(texts))
        reads = Reads.of_replies(prompts, replies)
        wanted = tree.rows(reads.text, reads.position)
        is_output = np.isin(np.arange(tree.size), wanted) | all_outputs
        rows = Rows.of(batch)
        rows.outputs = is_output.tolist()
        if graph := record(self._weights, rows):
            return graph, torch.from_numpy(is_output.cumsum()[wanted] - 1)
        if not self._shares_prefixes:
            raise self._refusal("llama.cpp does not evaluate a batch of it as one graph")
        self._shares_prefixes = False
        return self._record(prompts, replies, all_outputs)

    def _error(self, model: Backend, prompts: Sequence[Tokens], replies: Sequence[Tokens]) -> float:
        """The median of the rows, since rounding can send a token to other experts."""
        expected = np.concatenate(list(model.logits(prompts, replies)))
        with torch.no_grad():
            actual = self.logits(prompts, [reply[:-1] for reply in replies]).cpu().numpy()
        is_possible = np.isfinite(expected).all(0)
        expected, actual = expected[:, is_possible], actual[:, is_possible]
        return float(np.median((actual - expected).std(1) / expected.std(1)))

    def _check_shown(self, layers: Sequence[int]) -> None:
        if hidden := set(layers) - set(self.layers):
            raise self._refusal(f"its graph does not show the output of block {min(hidden)}")

    def _refusal(self, reason: str) -> Error:
        return Error(
            f"No gradient can be taken through this {self.info.architecture!r} model: {reason}. "
            "Train from its --checkpoint, from --data, or by the weaker --method quick."
        )


def _by_token(output: Tensor, tokens: int) -> Tensor:
    """[tokens, width]. Of several residual streams, their mean."""
    if output[..., 0].numel() == tokens:
        return output.flatten(0, 2)
    return output.movedim(output.shape.index(tokens), 0).flatten(1, 2).mean(1)
