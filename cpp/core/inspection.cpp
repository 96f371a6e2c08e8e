#include "core/inspection.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <string_view>

namespace ggsteer {
namespace {

// N for a node that is named as the output of block N, if the model has such a block.
std::optional<size_t> named_output(const Ggml& ggml, Tensor* node, size_t blocks) {
    const std::string_view name = ggml.name(node);
    const size_t dash = name.rfind('-');
    const auto stem = name.substr(0, dash);
    if (dash == name.npos || !(stem == "l_out" || stem == "l_last" || stem.ends_with("_block_out"))) return {};
    size_t block = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + dash + 1, end, block);
    return parsed.ec == std::errc() && parsed.ptr == end && block < blocks ? std::optional(block) : std::nullopt;
}

// ggml names a tensor in its first graph, for good. A node on another device reads a copy, "DEVICE#NAME#NUMBER".
std::string_view operand_name(const Ggml& ggml, Tensor* node) {
    const std::string_view name = ggml.name(ggml.second_operand(node));
    const size_t first = name.find('#'), last = name.rfind('#');
    return first == last ? name : name.substr(first + 1, last - first - 1);
}

bool is_addition(const Ggml& ggml, Tensor* node) { return std::string_view(ggml.op(node)) == "ADD"; }

std::optional<size_t> marked_block(const Ggml& ggml, Tensor* node, size_t width, size_t blocks) {
    if (!may_be_marked(ggml, node, width)) return {};
    std::vector<float> row(width);  // a tensor that is split over devices can be read only in whole rows
    ggml.tensor_get(ggml.second_operand(node), row.data(), 0, width * sizeof(float));
    const float block = std::round(row[1] / mark);
    const bool is_marked = row[0] == mark && block >= 0 && block < static_cast<float>(blocks);
    return is_marked ? std::optional(static_cast<size_t>(block)) : std::nullopt;
}

}  // namespace

Role Layout::role_of(const Ggml& ggml, Tensor* node) const {
    const auto named = named_output(ggml, node, blocks.size());
    if (named && !(blocks[*named].adds_vector && is_addition(ggml, node))) return {*named, false, true};
    if (named && blocks[*named].is_named_adder && blocks[*named].nodes == 1) return {*named, true, true};
    if (named || (has_unnamed_adder && is_addition(ggml, node))) {
        const auto block = std::ranges::find(blocks, operand_name(ggml, node), &Block::vector);
        if (block != blocks.end() && block->adds_vector) {
            return {static_cast<size_t>(block - blocks.begin()), true, named || block->nodes == 0};
        }
    }
    return {named.value_or(0), false, named.has_value()};
}

bool may_be_marked(const Ggml& ggml, Tensor* node, size_t width) {
    return is_addition(ggml, node) && ggml.bytes(ggml.second_operand(node)) == width * sizeof(float);
}

void inspect(const Ggml& ggml, Tensor* node, size_t width, Layout& layout) {
    if (std::string_view(ggml.op(node)) == "GET_ROWS" && ggml.extent(node, 0) % width == 0) {
        layout.selects_outputs |= !std::string_view(ggml.name(ggml.first_operand(node))).ends_with(".weight");
    }
    const auto named = named_output(ggml, node, layout.blocks.size());
    const auto marked = marked_block(ggml, node, width, layout.blocks.size());
    if (!named && !marked) return;
    if (std::ranges::find(layout.operations, ggml.op(node)) == layout.operations.end()) {
        layout.operations.push_back(ggml.op(node));
    }
    if (layout.streams == 0) {
        const size_t rows = ggml.extent(node, 1), planes = ggml.extent(node, 2);
        layout.streams_inside = planes == inspected_rows && rows > 1;
        layout.streams = layout.streams_inside ? rows : planes;
        layout.keeps_rows = layout.streams_inside || rows == inspected_rows;
    }
    if (named) ++layout.blocks[*named].nodes;
    if (marked) {
        Block& block = layout.blocks[*marked];
        block.adds_vector = true;
        block.is_named_adder = named == marked;
        layout.has_unnamed_adder |= !block.is_named_adder;
        block.vector = operand_name(ggml, node);
    }
}

}  // namespace ggsteer
