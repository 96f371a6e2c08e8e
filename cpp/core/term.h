// What can be done to one row of the residual stream.
#pragma once

#include <optional>
#include <span>
#include <vector>

namespace ggsteer {

float dot(std::span<const float> a, std::span<const float> b);
void add_scaled(std::span<float> to, float scale, std::span<const float> from);

// A reading of one block's output: row · direction + bias.
struct Projection {
    size_t block;
    std::vector<float> direction;
    float bias;

    float read(std::span<const float> row) const { return dot(row, direction) + bias; }
};

enum class Operator {
    add,        // h + s·v
    piecewise,  // h + s·sign(h·v)·v
    confine,    // h + s·(clip(h·v, low, high) − h·v)·v, for a unit v
};

struct Edit {
    std::vector<float> direction;  // empty where the block is left alone
    float low = 0;
    float high = 0;
};

// One operator over many blocks. It never changes; the strength comes with each row.
struct Term {
    Operator op;
    std::vector<Edit> edits;  // by block
    bool keep_norm = false;
    std::optional<Projection> gate;  // from the gate's block on, only rows that read above zero are edited

    bool touches(size_t block) const { return block < edits.size() && !edits[block].direction.empty(); }
    bool gated_at(size_t block) const { return gate && block >= gate->block; }
    // Whether the edit does not depend on the row, so that the graph's own addition can make it.
    bool plain_at(size_t block) const { return op == Operator::add && !keep_norm && !gated_at(block); }
    void apply(size_t block, float strength, std::span<float> row) const;
};

}  // namespace ggsteer
