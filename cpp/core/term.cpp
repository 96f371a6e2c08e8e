#include "core/term.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ggsteer {

float dot(std::span<const float> a, std::span<const float> b) {
    // Separate sums let the compiler vectorise without -ffast-math.
    constexpr size_t lanes = 16;
    float sums[lanes] = {};
    size_t i = 0;
    for (; i + lanes <= a.size(); i += lanes) {
        for (size_t lane = 0; lane < lanes; ++lane) sums[lane] += a[i + lane] * b[i + lane];
    }
    for (; i < a.size(); ++i) sums[0] += a[i] * b[i];
    return std::accumulate(sums, sums + lanes, 0.0f);
}

void add_scaled(std::span<float> to, float scale, std::span<const float> from) {
    for (size_t i = 0; i < to.size(); ++i) to[i] += scale * from[i];
}

void Term::apply(size_t block, float strength, std::span<float> row) const {
    const Edit& edit = edits[block];
    const float norm_before = keep_norm ? std::sqrt(dot(row, row)) : 0;
    if (op != Operator::add) {
        const float along = dot(row, edit.direction);
        strength *= op == Operator::piecewise ? static_cast<float>((along > 0) - (along < 0))
                                              : std::min(std::max(along, edit.low), edit.high) - along;
    }
    add_scaled(row, strength, edit.direction);
    if (const float norm_after = keep_norm ? std::sqrt(dot(row, row)) : 0; norm_after > 0) {
        const float ratio = norm_before / norm_after;
        for (float& value : row) value *= ratio;
    }
}

}  // namespace ggsteer
