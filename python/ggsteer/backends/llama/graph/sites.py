"""Finds a site in a recorded graph by the matrices that border it, so that no architecture needs a rule of its own."""

import math
import re
from collections.abc import Iterable, Iterator

from ....core.errors import Error
from ....core.sites import Site
from ...differentiable import Writer
from .nodes import Graph, Node

# The last matrices of a block's two parts. A recurrent block's mixer counts as its attention.
_LAST_MATRICES = {
    "attention": r"attn_output(_b)?|ssm_out|shortconv\.out_proj|time_mix_output",
    "mlp": r"ffn_down(_exps|_shexp)?|channel_mix_value",
}
_PART_OF = {"attention": "attention", "head": "attention", "mlp": "mlp", "neuron": "mlp"}


def products_of(graph: Graph, part: str, layer: int) -> list[Node]:
    name = re.compile(rf"blk\.{layer}\.({_LAST_MATRICES[part]})\.weight")
    return [node for node in graph.nodes if node.op in ("MUL_MAT", "MUL_MAT_ID") and name.fullmatch(_matrix(node))]


def locate(graph: Graph, site: Site) -> tuple[Node, tuple[int, ...]]:
    """Its node, and the shape of one token's values."""
    tokens = math.prod(graph.logits.shape[:3])
    node, heads = _node(graph, site)
    size = math.prod(node.shape) // tokens
    if site.kind in ("residual", "attention", "mlp") and size != node.shape[3]:
        raise Error(f"This model has several residual streams, so it has no single {site.kind} site.")
    return node, (heads, size // heads) if heads else (size,)


def writers(graph: Graph, blocks: int) -> Iterator[Writer]:
    """Of experts, only one that all tokens share."""
    for layer in range(blocks):
        by_part = {part: products_of(graph, part, layer) for part in _LAST_MATRICES}
        for part, products in by_part.items():
            if len(dense := [each for each in products if each.op == "MUL_MAT"]) != 1:
                continue
            site = Site("mlp" if part == "mlp" else "attention", layer)
            try:
                added = locate(graph, site)[0]
            except Error:
                added = None
            if added or products == dense:
                depth = layer + (0.5 if part == "attention" and by_part["mlp"] else 1)
                readers = _readers(graph, added, layer) if added and part == "mlp" else ()
                yield Writer(_matrix(dense[0]), site, depth, bool(added), readers)


def _readers(graph: Graph, added: Node, layer: int) -> tuple[str, ...]:
    stream = next(node for node in graph.nodes if node.op == "ADD" and added in node.sources)
    names = (_matrix(node) for node in graph.nodes if node.op == "MUL_MAT" and node.sources[1] is stream)
    return tuple(name for name in names if name.startswith(f"blk.{layer}."))


def _matrix(product: Node) -> str:
    """Empty where it multiplies no weight."""
    first = _source(product, 0)
    return first.detail.name if first.op == "WEIGHT" else ""


def around(graph: Graph, writer: Writer) -> list[Node]:
    """As `Differentiable.around` gives them."""
    product = next(node for node in graph.nodes if node.op == "MUL_MAT" and _matrix(node) == writer.matrix)
    result = product
    for node in graph.nodes:  # NVFP4's scale comes before an adapter, and a bias is as good as before it
        if node.op in ("MUL", "ADD") and node.sources[0] is result and (weight := _source(node, 1)).op == "WEIGHT":
            result = node if weight.detail.name.endswith((".scale", ".bias")) else result
    if not writer.is_shown:
        return [_source(product, 1)]
    joined: list[Node] = []
    if experts := [each for each in products_of(graph, writer.site.kind, writer.site.layer) if each is not product]:
        own, theirs = _descendants(graph, [product]), _descendants(graph, experts)
        total = next(node for node in graph.nodes if node in own and node in theirs)
        joined = [next(each for each in total.sources if each and each in own), total]
    return [_source(product, 1), result, *joined, locate(graph, writer.site)[0]]


def _node(graph: Graph, site: Site) -> tuple[Node, int]:
    if site.kind == "residual":
        if site.layer not in graph.blocks:
            raise Error(f"The model's graph does not show the output of block {site.layer}.")
        return graph.blocks[site.layer], 0
    part = _PART_OF[site.kind]
    if not (products := products_of(graph, part, site.layer)):
        raise Error(f"Block {site.layer} has no {part} that ggsteer can find.")
    if site.kind == part:
        return _contribution(graph, products, site), 0
    if len(products) > 1 or products[0].op != "MUL_MAT":
        raise Error(f"Block {site.layer} has several last matrices, as experts do, so it has no fixed {site.kind}s.")
    inputs = _unviewed(_source(products[0], 1))
    if site.kind == "neuron":
        return inputs, 0
    earlier = graph.blocks.get(site.layer - 1)
    own = graph.needed_for([inputs], [earlier] if earlier else [])
    if not (attentions := [node for node in own if node.op == "FLASH_ATTN_EXT"]):
        raise Error(f"Block {site.layer} has no attention heads that ggsteer can find.")
    return inputs, attentions[-1].shape[2]


def _contribution(graph: Graph, products: list[Node], site: Site) -> Node:
    """The first sum of these products with something that their input has no part in: the residual stream."""
    after_all = set.intersection(*(_descendants(graph, [product]) for product in products))
    widths = {product.shape[3] for product in products}  # experts may work in a narrower space
    after_inputs = _descendants(graph, [_unviewed(_source(product, 1)) for product in products])
    for node in graph.nodes:
        if node is graph.blocks.get(site.layer):  # as where an operation of its own mixes several streams
            break
        if node.op == "ADD" and node in after_all and node.shape[3] in widths:
            for own, other in (node.sources, node.sources[::-1]):
                if own and other and own in after_all and other not in after_inputs and other.op != "WEIGHT":
                    return own
    raise Error(f"The model's graph does not show what block {site.layer}'s {site.kind} adds.")


def _descendants(graph: Graph, nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves."""
    found = set(nodes)
    for node in graph.nodes:
        if not found.isdisjoint(node.sources):
            found.add(node)
    return found


def _unviewed(node: Node) -> Node:
    """Each reader of a reshaped value has a view of its own, as an adapter has, and an edit must reach them all."""
    strides = tuple(math.prod(node.shape[axis + 1 :]) for axis in range(4))
    if node.op != "VIEW" or math.prod(node.shape) != math.prod((whole := _source(node, 0)).shape):
        return node
    is_plain = all(size == 1 or a == b for size, a, b in zip(node.shape, node.detail.strides, strides, strict=True))
    return whole if is_plain else node


def _source(node: Node, place: int) -> Node:
    source = node.sources[place]
    assert source
    return source
