// llama.cpp's sampler chain, with the grammar and the reasoning budget that a session asks for.
#pragma once

#include <cmath>
#include <stdexcept>
#include <vector>

#include "bridge/session.h"
#include "sampling.h"

namespace ggsteer {

inline void follow_session(common_params_sampling& options, const Session& session) {
    session.native.apply_sampling(options);
    if (!session.vocabulary || session.native.thinking_end_tags().empty()) return;
    const auto tokens = [&](const std::string& tag) { return common_tokenize(session.vocabulary, tag, false, true); };
    options.reasoning_budget_start = tokens(session.native.thinking_start_tag());
    for (const auto& tag : session.native.thinking_end_tags()) options.reasoning_budget_end.push_back(tokens(tag));
    options.reasoning_budget_forced = options.reasoning_budget_end.front();
    // Where the prompt opens the thought, its tokens after the tag count too, and would pass for the forced ones.
    const std::string& opening = session.native.generation_prompt();
    const size_t tag = opening.rfind(session.native.thinking_start_tag());
    if (options.reasoning_budget_tokens >= 0 && tag != opening.npos) {
        const auto spent = tokens(opening.substr(tag + session.native.thinking_start_tag().size())).size();
        options.reasoning_budget_tokens = std::max(options.reasoning_budget_tokens, static_cast<int32_t>(spent));
    }
}

class Sampler {
public:
    Sampler(const llama_model* model, common_params_sampling options, const std::vector<llama_token>& prompt) {
        options.no_perf = true;
        native_.reset(common_sampler_init(model, options));
        for (const llama_token token : prompt) common_sampler_accept(native_.get(), token, false);
    }

    // From the logits of a row of the context's last batch.
    llama_token sample(llama_context* context, int row) {
        const llama_token token = common_sampler_sample(native_.get(), context, row);
        const llama_token_data_array* candidates = common_sampler_get_candidates(native_.get(), false);
        if (candidates->data[candidates->selected].logit == -INFINITY) throw std::runtime_error("no token fits");
        return token;
    }

    // The likeliest tokens that the last `sample` chose among, with the probabilities that the chain gave them.
    // The chosen one is among them, even if that makes one more.
    std::vector<std::pair<llama_token, float>> candidates(size_t most) {
        const llama_token_data_array* all = common_sampler_get_candidates(native_.get(), true);
        std::vector<std::pair<llama_token, float>> kept;
        for (size_t i = 0; i < all->size && all->data[i].p > 0; ++i) {
            if (i < most || i == static_cast<size_t>(all->selected)) kept.emplace_back(all->data[i].id, all->data[i].p);
        }
        return kept;
    }

    void accept(llama_token token) { common_sampler_accept(native_.get(), token, true); }
    llama_sampler* chain() const { return common_sampler_get(native_.get()); }

private:
    common_sampler_ptr native_;
};

}  // namespace ggsteer
