"""Any causal transformers model, behind the same interface as a GGUF one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from transformers import AutoTokenizer, DynamicCache

from ggsteer_convert import Array

from ...core import progress
from ...core.errors import Error
from ...core.prefix_tree import PrefixTree
from ...core.prompts import Tokens
from ...core.steering import Steer
from ...store import hub
from ..capture import Capture, Links, Receiver
from ..interface import Backend, Branches, unsteered_prefix
from ..tokenizer import Tokenizer
from . import processes
from .forward import ModuleForward
from .hooks import StopEarly, adding, directions_of, info_of, watching
from .loading import evaluating, from_pretrained, load_module
from .packing import as_padded, as_tree


def load_checkpoint(
    source: Any, tokenizer: Any = None, *, device: str | None = None, dtype: Any = None, revision: str | None = None
) -> TorchBackend:
    """Gives a model to train on in PyTorch: from a repository, a folder, or a transformers model and its tokenizer.

    `device` is a PyTorch device, or "auto" to spread a large model over all GPUs. `revision` is the repository's.
    """
    is_loaded = isinstance(source, torch.nn.Module)
    name = source.config.name_or_path if is_loaded else str(source)
    if tokenizer is None:
        tokenizer = from_pretrained(AutoTokenizer, hub.checkpoint_folder(name, revision))
    if not is_loaded and processes.launched() and (device == "auto" or ":" in (device or "")):
        raise Error(f"Under torchrun each process takes its own GPU, so the device cannot be {device!r}.")
    module = source if is_loaded else load_module(hub.checkpoint_folder(name, revision), device, dtype)
    return TorchBackend(module, _Vocabulary(tokenizer), Path(name).resolve().name if Path(name).is_dir() else name)


class TorchBackend(Backend):
    def __init__(self, module: Any, tokenizer: Tokenizer, name: str) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.info = info_of(module, name)
        config = module.config.get_text_config()
        self.context_length = getattr(config, "max_position_embeddings", None) or 2**20
        windows = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size")]
        self._window = min(filter(None, [*windows, self.context_length]))
        self._batch_rows = 384 if module.device.type == "cpu" else 2048

    def shares_prefixes(self, longest: int) -> bool:
        return longest <= self._window and self._obeys_tree_mask  # our mask knows no sliding window

    def spread[T, R](self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        own = processes.own_part(items)
        return processes.gathered(work(own) if own else [])

    def differentiable(self, device: str | None = None) -> ModuleForward:
        """On the device that the module is on."""
        return ModuleForward(self, self.module)

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        directions = directions_of(steer, self.info)
        for prompt, reply in zip(prompts, replies, strict=True):
            tokens = torch.tensor([[*prompt, *reply[:-1]]], device=self.module.device)
            with evaluating(self.module), torch.inference_mode(), adding(self.module, directions):
                logits = self.module(tokens, use_cache=False).logits[0, len(prompt) - 1 :]
            yield logits.float().cpu().numpy()

    @contextmanager
    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> Iterator[Branches]:
        each = [directions_of(steer, self.info) for steer in steers]
        zero = torch.zeros(self.info.width)
        layers = {layer for directions in each for layer in directions}
        stacked = {
            layer: torch.stack([d.get(layer, zero) for d in each])[:, None].to(self.module.device) for layer in layers
        }
        shared = unsteered_prefix(prompts, steers) if self.shares_prefixes(2 * max(map(len, prompts))) else 0
        with evaluating(self.module), torch.inference_mode():
            branches = _Branches(self.module, prompts, [shared if steer is None else 0 for steer in steers])
            with adding(self.module, stacked):
                yield branches

    def _sums(self, capture: Capture, targets: int) -> Array:
        # Neighbours in sorted order share the most, so they stay in one process.
        texts = capture.texts
        own = processes.own_part(sorted(range(len(texts)), key=lambda text: tuple(texts[text])))
        part = replace(capture, texts=[texts[text] for text in own], reads=capture.reads.among(np.array(own, np.intp)))
        return processes.summed(torch.from_numpy(super()._sums(part, targets))).numpy()

    def run_capture(self, capture: Capture, receive: Receiver) -> None:
        if capture.feedback:
            raise self._needs_gguf()
        tree, links = capture.as_tree(self.shares_prefixes(max(map(len, capture.texts))))
        with (
            adding(self.module, directions_of(capture.steer, self.info)),
            progress.stage("Reading", tree.size) as advance,
        ):
            self._collect(tree, links, capture.layers, receive, advance)

    def _collect(
        self, tree: PrefixTree, links: Links, layers: list[int], receive: Receiver, advance: Callable[[int], object]
    ) -> None:
        cache = DynamicCache()
        for batch in tree.batches(self._batch_rows, self._batch_rows if tree.shares else 32):
            packed = as_tree(batch, self.module) if tree.shares else as_padded(batch, self.module)
            some, own = links.within(batch.first_row, len(batch.tokens)).renumbered()
            totals = torch.zeros(len(some), len(layers), self.info.width)
            places, targets = packed.places[own.row], torch.tensor(own.target)
            weights = torch.tensor(own.weight, dtype=torch.float32)[:, None]

            def gather(layer: int, hidden: torch.Tensor) -> torch.Tensor:
                rows = hidden.flatten(0, 1)[places.to(hidden.device)].float().cpu()  # noqa: B023  (called in this turn)
                totals[:, layers.index(layer)].index_add_(0, targets, rows * weights)  # noqa: B023
                if layer == layers[-1]:
                    raise StopEarly
                return hidden

            _keep(cache, slice(batch.kept[0]))
            with evaluating(self.module), torch.no_grad(), watching(self.module, layers, gather), suppress(StopEarly):
                self.module(**packed.inputs, cache=cache if tree.shares else None, use_cache=tree.shares)
            _keep(cache, packed.last_path)
            receive(some, totals.numpy())
            advance(len(batch.tokens))

    @cached_property
    def _obeys_tree_mask(self) -> bool:
        """Recurrent layers ignore the mask, and ALiBi the positions. Try a small tree against the same texts apart."""
        results: list[Array] = []
        for share in (False, True):
            tree = PrefixTree([range(1, 12), [1, 2, 20]], share)
            last = Links(np.array([tree.size - 1]), np.array([0]), np.array([1.0]))
            try:
                self._collect(
                    tree, last, [min(self.info.blocks - 1, 5)], lambda _, sums: results.append(sums), lambda rows: None
                )
            except Exception:  # each architecture has its own way of refusing a mask or a cache
                if not share:
                    raise
                return False
        tolerance = 1e-4 if self.module.dtype == torch.float32 else 3e-2
        return bool(np.linalg.norm(results[0] - results[1]) <= tolerance * np.linalg.norm(results[0]))


def _keep(cache: Any, columns: Any) -> None:
    for layer in cache.layers:
        if layer.is_initialized:
            layer.keys, layer.values = layer.keys[:, :, columns], layer.values[:, :, columns]


class _Branches:
    def __init__(self, module: Any, prompts: Sequence[Tokens], shared: Sequence[int]) -> None:
        """So many tokens of each prompt are a prefix, which is read once, now. Where that is 0, a row masks it out."""
        prefix = max((list(prompt[:count]) for prompt, count in zip(prompts, shared, strict=True)), key=len)
        rests = [list(prompt[count:]) for prompt, count in zip(prompts, shared, strict=True)]
        longest = max(map(len, rests))
        masks = (
            [int(count > 0)] * len(prefix) + [0] * (longest - len(rest)) + [1] * len(rest)
            for rest, count in zip(rests, shared, strict=True)
        )
        self._module = module
        self._unseen = torch.tensor([[0] * (longest - len(rest)) + rest for rest in rests], device=module.device)
        self._mask = torch.tensor(list(masks), device=module.device)
        self._cache = None
        if prefix:
            self._cache = module(torch.tensor([prefix], device=module.device), use_cache=True, logits_to_keep=1).cache
            self._cache.batch_repeat_interleave(len(prompts))

    def logits(self) -> Array:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._unseen.shape[1] :]
        output = self._module(
            input_ids=self._unseen,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        self._unseen = self._unseen[:, :0]
        return output.logits[:, -1].float().cpu().numpy()

    def extend(self, tokens: Sequence[int | None]) -> None:
        column = torch.tensor([[token or 0] for token in tokens], device=self._mask.device)
        self._unseen = torch.cat([self._unseen, column], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(column)], 1)


class _Vocabulary(Tokenizer):
    def __init__(self, source: Any) -> None:
        self._source = source
        self.template = source.get_chat_template() if source.chat_template else None
        self.bos, self.eos = source.bos_token_id, source.eos_token_id
        self.size = len(source)
        self.adds_bos = source.encode("a")[0] == self.bos
        self._controls = {token for token, added in source.added_tokens_decoder.items() if added.special}

    def _split(self, text: str) -> list[int]:
        return self._source.encode(text, add_special_tokens=False)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._source.decode(list(tokens), clean_up_tokenization_spaces=False)

    def is_control(self, token: int) -> bool:
        return token in self._controls

    def ends_reply(self, token: int) -> bool:
        return token in self._controls  # which of them ends a turn differs from model to model
