// llama.cpp's samplers spend most of their time listing the whole vocabulary, of which top-k needs only the head.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ggsteer {

// As llama_token_data and llama_token_data_array.
struct Candidate {
    int32_t token;
    float logit;
    float probability;
};
struct Candidates {
    Candidate* data;
    size_t size;
    int64_t selected;
    bool sorted;
};
using ApplySampler = void (*)(void* sampler, Candidates*);

// Gives a sampler that starts with top-k a list that holds the `top_k` largest logits, and returns its token.
int32_t sample_head(ApplySampler apply, void* sampler, std::span<const float> logits, size_t top_k);

}  // namespace ggsteer
