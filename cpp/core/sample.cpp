#include "core/sample.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace ggsteer {

int32_t sample_head(ApplySampler apply, void* sampler, std::span<const float> logits, size_t top_k) {
    constexpr size_t stride = 32;
    std::vector<Candidate> head;
    float least = -std::numeric_limits<float>::infinity();  // the k-th largest when the list was last pruned
    for (size_t start = 0; start < logits.size(); start += stride) {
        const auto part = logits.subspan(start, std::min(stride, logits.size() - start));
        int above = 0;
        for (const float logit : part) above += logit >= least;  // vectorises, unlike the loop below
        for (size_t i = 0; above && i < part.size(); ++i) {
            if (part[i] >= least) head.push_back({static_cast<int32_t>(start + i), part[i], 0});
        }
        if (head.size() >= 2 * top_k) {
            const auto kept = head.begin() + static_cast<std::ptrdiff_t>(top_k);
            std::ranges::nth_element(head, kept - 1, std::ranges::greater(), &Candidate::logit);
            head.erase(kept, head.end());
            least = head.back().logit;
        }
    }
    Candidates candidates{head.data(), head.size(), -1, false};
    apply(sampler, &candidates);
    return candidates.data[candidates.selected].token;
}

}  // namespace ggsteer
