"""Any causal transformers model, behind the same interface as a GGUF one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from transformers import AutoTokenizer, DynamicCache

from ggsteer_convert import Array

from .. import hub
from ..backend import Backend, Branches, Links, Reads
from ..errors import Error
from ..prefix_tree import PrefixTree
from ..steering import Steer
from ..tokenizer import Tokenizer, Tokens
from . import processes
from .forward import ModuleForward
from .hooks import StopEarly, adding, directions_of, shape_of, watching
from .loading import evaluating, from_pretrained, load_module
from .packing import as_padded, as_tree


def load_checkpoint(source: Any, tokenizer: Any = None, *, device: str | None = None, dtype: Any = None) -> TorchModel:
    """A repository, a folder, or a transformers model that is already loaded, with its tokenizer.

    `device` is a PyTorch device, or "auto" to spread a large model over all GPUs.
    """
    is_loaded = isinstance(source, torch.nn.Module)
    name = source.config.name_or_path if is_loaded else str(source)
    if tokenizer is None:
        tokenizer = from_pretrained(AutoTokenizer, hub.checkpoint_folder(name))
    if not is_loaded and processes.launched() and (device == "auto" or ":" in (device or "")):
        raise Error(f"Under torchrun each process takes its own GPU, so the device cannot be {device!r}.")
    module = source if is_loaded else load_module(hub.checkpoint_folder(name), device, dtype)
    return TorchModel(module, _Vocabulary(tokenizer), Path(name).resolve().name if Path(name).is_dir() else name)


class TorchModel(Backend):
    def __init__(self, module: Any, tokenizer: Tokenizer, name: str) -> None:
        self.module = module
        self.tokenizer = tokenizer
        self.shape = shape_of(module, name)
        config = module.config.get_text_config()
        self.context_length = getattr(config, "max_position_embeddings", None) or 2**20
        windows = [getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size", "window_size")]
        self._window = min(filter(None, [*windows, self.context_length]))
        self._wave_rows = 384 if module.device.type == "cpu" else 2048

    def shares_prefixes(self, longest: int) -> bool:
        return longest <= self._window and self._obeys_tree_mask  # our mask knows no sliding window

    def spread[T, R](self, work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        own = processes.own_part(items)
        return processes.gathered(work(own) if own else [])

    def differentiable(self, device: str | None = None) -> ModuleForward:
        """On the device that the module is on."""
        return ModuleForward(self, self.module)

    def logits(self, prompts: Sequence[Tokens], replies: Sequence[Tokens], steer: Steer = None) -> Iterator[Array]:
        directions = directions_of(steer, self.shape)
        for prompt, reply in zip(prompts, replies, strict=True):
            tokens = torch.tensor([[*prompt, *reply[:-1]]], device=self.module.device)
            with evaluating(self.module), torch.inference_mode(), adding(self.module, directions):
                logits = self.module(tokens, use_cache=False).logits[0, len(prompt) - 1 :]
            yield logits.float().cpu().numpy()

    @contextmanager
    def branches(self, prompts: Sequence[Tokens], steers: Sequence[Steer]) -> Iterator[Branches]:
        each = [directions_of(steer, self.shape) for steer in steers]
        zero = torch.zeros(self.shape.width)
        layers = {layer for directions in each for layer in directions}
        stacked = {
            layer: torch.stack([d.get(layer, zero) for d in each])[:, None].to(self.module.device) for layer in layers
        }
        with evaluating(self.module), torch.inference_mode(), adding(self.module, stacked):
            yield _Branches(self.module, prompts)

    def _sums(self, texts: Sequence[Tokens], reads: Reads, layers: list[int], targets: int) -> Array:
        # Neighbours in sorted order share the most, so they stay in one process.
        own = np.array(processes.own_part(sorted(range(len(texts)), key=lambda text: tuple(texts[text]))), np.intp)
        sums = super()._sums([texts[text] for text in own.tolist()], reads.among(own), layers, targets)
        return processes.summed(torch.from_numpy(sums)).numpy()

    def _collect(
        self, tree: PrefixTree, links: Links, layers: list[int], sums: Array, advance: Callable[[int], object]
    ) -> None:
        totals = torch.from_numpy(sums)
        cache = DynamicCache()
        for wave in tree.waves(self._wave_rows, self._wave_rows if tree.shares else 32):
            packed = as_tree(wave, self.module) if tree.shares else as_padded(wave, self.module)
            own = links.within(wave.first_row, len(wave.tokens))
            places, targets = packed.places[own.row], torch.tensor(own.target)
            weights = torch.tensor(own.weight, dtype=torch.float32)[:, None]

            def gather(layer: int, hidden: torch.Tensor) -> torch.Tensor:
                rows = hidden.flatten(0, 1)[places.to(hidden.device)].float().cpu()  # noqa: B023  (called in this turn)
                totals[:, layers.index(layer)].index_add_(0, targets, rows * weights)  # noqa: B023
                if layer == layers[-1]:
                    raise StopEarly
                return hidden

            _keep(cache, slice(wave.kept[0]))
            with evaluating(self.module), torch.no_grad(), watching(self.module, layers, gather), suppress(StopEarly):
                self.module(**packed.inputs, cache=cache if tree.shares else None, use_cache=tree.shares)
            _keep(cache, packed.last_path)
            advance(len(wave.tokens))

    @cached_property
    def _obeys_tree_mask(self) -> bool:
        """Recurrent layers ignore the mask, and ALiBi the positions. Try a small tree against the same texts apart."""
        results = []
        for share in (False, True):
            tree = PrefixTree([range(1, 12), [1, 2, 20]], share)
            sums = np.zeros((1, 1, self.shape.width), np.float32)
            last = Links(np.array([tree.size - 1]), np.array([0]), np.array([1.0]))
            try:
                self._collect(tree, last, [min(self.shape.blocks - 1, 5)], sums, lambda rows: None)
            except Exception:  # each architecture has its own way of refusing a mask or a cache
                if not share:
                    raise
                return False
            results.append(sums)
        tolerance = 1e-4 if self.module.dtype == torch.float32 else 3e-2
        return bool(np.linalg.norm(results[0] - results[1]) <= tolerance * np.linalg.norm(results[0]))


def _keep(cache: Any, columns: Any) -> None:
    for layer in cache.layers:
        if layer.is_initialized:
            layer.keys, layer.values = layer.keys[:, :, columns], layer.values[:, :, columns]


class _Branches:
    def __init__(self, module: Any, prompts: Sequence[Tokens]) -> None:
        longest = max(map(len, prompts))
        self._module = module
        self._unseen = torch.tensor([[0] * (longest - len(p)) + list(p) for p in prompts], device=module.device)
        self._mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts], device=module.device)
        self._cache = None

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
