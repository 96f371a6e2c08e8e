#include "core/tap.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace ggsteer {
namespace {

void require(bool holds, const char* fault) {
    if (!holds) throw std::invalid_argument(fault);
}

}  // namespace

Tap::Tap(const Ggml& ggml, size_t blocks, size_t width)
    : ggml_(ggml), width_(width), layout_{std::vector<Block>(blocks)}, operands_(blocks), work_(blocks) {}

bool Tap::callback(Tensor* node, bool asking, void* user) noexcept {
    Tap& tap = *static_cast<Tap*>(user);
    try {
        return asking ? tap.ask(node) : tap.visit(node);
    } catch (const std::exception& fault) {
        if (tap.fault_.empty()) tap.fault_ = fault.what();
        return !asking;  // let the graph finish
    }
}

void Tap::begin_inspection() {
    begin({}, {}, {});
    layout_ = Layout{std::vector<Block>(blocks_.size())};
    inspecting_ = true;
}

void Tap::begin(std::vector<ScaledTerms> terms, std::vector<Projections> projections,
                const std::vector<bool>& outputs) {
    require(terms.size() == outputs.size() && projections.size() == outputs.size(),
            "a pass needs one entry for each row");
    std::vector<size_t> output_rows;
    for (size_t row = 0; row < outputs.size(); ++row) {
        if (outputs[row]) output_rows.push_back(row);
    }
    if (terms != terms_ || output_rows != output_rows_) ++version_;
    terms_ = std::move(terms);
    projections_ = std::move(projections);
    output_rows_ = std::move(output_rows);
    all_rows_.resize(outputs.size());
    std::iota(all_rows_.begin(), all_rows_.end(), size_t{0});
    uniform_ = std::adjacent_find(terms_.begin(), terms_.end(), std::not_equal_to<>()) == terms_.end();
    collection_ = {};
    inspecting_ = stopped_ = false;
    fault_.clear();
    plan();
}

bool Tap::in_graph(const Term& term, size_t block) const {
    return add_in_graph_ && blocks_[block].adds_vector && term.plain_at(block);
}

// Checks the pass against the model and notes what each block has to do.
void Tap::plan() {
    std::fill(work_.begin(), work_.end(), Work{});
    readings_.resize(terms_.size());
    open_gates_.resize(terms_.size());
    const auto read_at = [&](const Projection& projection) {
        require(projection.block < blocks_.size() && projection.direction.size() == width_,
                "a projection does not fit the model");
        work_[projection.block].needed = work_[projection.block].visit = true;
    };
    for (size_t row = 0; row < terms_.size(); ++row) {
        readings_[row].assign(projections_[row].size(), std::numeric_limits<float>::quiet_NaN());
        open_gates_[row].assign(terms_[row].size(), false);
        for (const auto& projection : projections_[row]) read_at(*projection);
        if (row > 0 && terms_[row] == terms_[row - 1]) continue;
        for (const auto& [term, strength] : terms_[row]) {
            require(term->edits.size() <= blocks_.size(), "a term has more blocks than the model");
            if (term->gate) read_at(*term->gate);
            for (size_t block = 0; block < term->edits.size(); ++block) {
                if (!term->touches(block)) continue;
                require(term->edits[block].direction.size() == width_, "a term is not as wide as the model");
                work_[block].needed = true;
                if (!in_graph(*term, block)) work_[block].visit = work_[block].edits = true;
            }
        }
    }
}

void Tap::collect(Collection collection) {
    require(!collection.blocks.empty(), "a collection needs a block");
    const size_t targets = collection.sums.size() / (collection.blocks.size() * width_);
    for (const auto* links : {&collection.reads, &collection.feedback}) {
        for (const auto& link : *links) require(link.row < terms_.size() && link.target < targets, "a link is astray");
    }
    for (const size_t block : collection.blocks) require(block < blocks_.size(), "the model has no such block");
    for (size_t place = 0; place < collection.blocks.size(); ++place) {
        Work& work = work_[collection.blocks[place]];
        work.needed = work.visit = true;
        work.edits |= !collection.feedback.empty();
        work.collected_as = static_cast<int>(place);
    }
    collection_ = std::move(collection);
}

void Tap::end() {
    collection_ = {};
    if (!fault_.empty()) throw std::runtime_error(std::exchange(fault_, {}));
    for (size_t block = 0; block < work_.size(); ++block) {
        const Work& work = work_[block];
        if (work.needed && !stopped_ && (work.visit ? work.nodes_seen == 0 : !work.added)) {
            throw std::runtime_error("its graph does not show the output of block " + std::to_string(block));
        }
    }
}

bool Tap::ask(Tensor* node) {
    if (stopped_) return true;  // so that visit() can skip the rest of this split too
    if (inspecting_) {
        if (may_be_marked(ggml_, node, width_)) return true;  // visit() inspects it
        inspect(ggml_, node, width_, layout_);
        return false;
    }
    // A node's name is on a cache line that nothing else reads, so most nodes are ruled out by their operation.
    if (std::ranges::find(layout_.operations, ggml_.op(node)) == layout_.operations.end()) return false;
    const auto [block, adds_vector, may_be_output] = layout_.role_of(ggml_, node);
    if (!adds_vector && !may_be_output) return false;
    Work& work = work_[block];
    const bool is_output = may_be_output && ++work.nodes_seen >= blocks_[block].nodes;
    work.added |= adds_vector;
    if (ggml_.rows(node) == 0) return false;
    if (adds_vector) point_at_operand(node, block);
    asked_block_ = block;
    return is_output && work.visit;
}

// Plain additions ride on llama.cpp's own control-vector node: no split of the graph, no copy of its rows.
void Tap::point_at_operand(Tensor* node, size_t block) {
    Tensor*& current = ggml_.second_operand(node);
    auto& operands = operands_[block];
    BufferType* type = ggml_.buffer_type(ggml_.buffer(current));
    auto operand = std::find_if(operands.begin(), operands.end(), [&](const Operand& o) { return o.type() == type; });
    if (!work_[block].needed && (operand == operands.end() || operand->tensor() != current)) return;
    if (operand == operands.end()) operand = operands.emplace(operands.end(), ggml_, type, blocks_[block].vector);
    if (operand->version != version_) {
        static const std::vector<size_t> first_row = {0};
        const auto& rows = uniform_ ? first_row : rows_of(node, block);
        scratch_.assign(rows.size() * width_, 0);
        for (size_t i = 0; i < rows.size(); ++i) {
            for (const auto& [term, strength] : terms_.at(rows[i])) {
                if (!term->touches(block) || !in_graph(*term, block)) continue;
                add_scaled(std::span(scratch_).subspan(i * width_, width_), strength, term->edits[block].direction);
            }
        }
        operand->upload(scratch_, width_, uniform_ || layout_.streams_inside ? 1 : ggml_.extent(node, 1));
        operand->version = version_;
    }
    current = operand->tensor();
}

const std::vector<size_t>& Tap::rows_of(Tensor* node, size_t block) const {
    const auto total = static_cast<size_t>(ggml_.rows(node));
    if (ggml_.is_contiguous(node) && ggml_.bytes(node) == total * width_ * sizeof(float)) {
        if (total == all_rows_.size() * layout_.streams) return all_rows_;
        if (total == output_rows_.size() * layout_.streams) return output_rows_;
    }
    throw std::runtime_error("the output of its block " + std::to_string(block) + " is not one row for each token");
}

bool Tap::visit(Tensor* node) {
    if (stopped_) return false;
    if (inspecting_) return inspect(ggml_, node, width_, layout_), true;
    const size_t block = asked_block_;
    const Work& work = work_[block];
    const auto& rows = rows_of(node, block);
    const bool on_host = ggml_.buffer_is_host(ggml_.buffer(node));
    const size_t size = rows.size() * layout_.streams * width_;
    if (!on_host) scratch_.resize(size);
    const std::span values(on_host ? static_cast<float*>(ggml_.data(node)) : scratch_.data(), size);
    if (!on_host) {
        ggml_.tensor_get(node, values.data(), 0, values.size_bytes());
        bytes_fetched += values.size_bytes();
    }
    layout_.streams == 1 ? edit_rows(block, rows, values) : edit_streams(block, rows, values);
    if (!on_host && work.edits) ggml_.tensor_set(node, values.data(), 0, values.size_bytes());
    stopped_ = collection_.stop_early && block == std::ranges::max(collection_.blocks);
    return !stopped_;
}

void Tap::edit_rows(size_t block, const std::vector<size_t>& rows, std::span<float> values) {
    for (size_t i = 0; i < rows.size(); ++i) edit_row(block, rows[i], values.subspan(i * width_, width_));
    if (const int place = work_[block].collected_as; place >= 0) {
        require(rows.size() == all_rows_.size(), "collecting from the last block needs every row as an output");
        gather(static_cast<size_t>(place), values);
    }
}

void Tap::edit_streams(size_t block, const std::vector<size_t>& rows, std::span<float> values) {
    const size_t streams = layout_.streams;
    const auto for_each_stream = [&](std::span<float> per_token, auto action) {
        for (size_t row = 0; row < rows.size() * streams; ++row) {
            const size_t token = layout_.streams_inside ? row / streams : row % rows.size();
            action(values.subspan(row * width_, width_), per_token.subspan(token * width_, width_));
        }
    };
    std::vector<float> means(rows.size() * width_);
    const float share = 1 / static_cast<float>(streams);
    for_each_stream(means, [&](auto stream, auto mean) { add_scaled(mean, share, stream); });
    std::vector<float> changes = means;
    edit_rows(block, rows, changes);
    add_scaled(changes, -1, means);
    for_each_stream(changes, [](auto stream, auto change) { add_scaled(stream, 1, change); });
}

void Tap::edit_row(size_t block, size_t row, std::span<float> values) {
    const ScaledTerms& terms = terms_[row];
    for (const auto& [term, strength] : terms) {
        if (term->touches(block) && term->plain_at(block) && !in_graph(*term, block))
            term->apply(block, strength, values);
    }
    for (size_t i = 0; i < terms.size(); ++i) {
        const auto& gate = terms[i].first->gate;
        if (gate && gate->block == block) open_gates_[row][i] = gate->read(values) > 0;
    }
    for (size_t i = 0; i < terms.size(); ++i) {
        const auto& [term, strength] = terms[i];
        if (!term->touches(block) || term->plain_at(block)) continue;
        if (!term->gated_at(block) || open_gates_[row][i]) term->apply(block, strength, values);
    }
    for (size_t i = 0; i < projections_[row].size(); ++i) {
        if (projections_[row][i]->block == block) readings_[row][i] = projections_[row][i]->read(values);
    }
}

void Tap::gather(size_t place, std::span<float> values) {
    const auto row = [&](const Collection::Link& link) { return values.subspan(link.row * width_, width_); };
    const auto sum = [&](const Collection::Link& link) {
        return collection_.sums.subspan((link.target * collection_.blocks.size() + place) * width_, width_);
    };
    for (const auto& link : collection_.reads) add_scaled(sum(link), link.weight, row(link));
    for (const auto& link : collection_.feedback) add_scaled(row(link), link.weight, sum(link));
}

}  // namespace ggsteer
