// Reads and edits the residual stream from llama.cpp's evaluation callback.
//
// A pass is one physical batch, whose rows reach the graph in the order given: begin(), llama_decode(), end().
// Each block's output goes through: plain additions, gates, the other edits in order, projections, the collection.
// Where a model keeps several residual streams, its output is their mean, and an edit moves all of them alike.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "core/ggml.h"
#include "core/inspection.h"
#include "core/operand.h"
#include "core/term.h"

namespace ggsteer {

using ScaledTerm = std::pair<std::shared_ptr<Term>, float>;  // a term and its strength
using ScaledTerms = std::vector<ScaledTerm>;
using Projections = std::vector<std::shared_ptr<Projection>>;

// Weighted sums of rows, block by block.
struct Collection {
    struct Link {
        size_t row;
        size_t target;
        float weight;
    };
    std::vector<size_t> blocks;
    std::span<float> sums;       // [targets, blocks, width], owned by the caller, added to
    std::vector<Link> reads;     // sums[target] += weight · row
    std::vector<Link> feedback;  // then row += weight · sums[target], before the next block runs
    bool stop_early = false;     // skip the deeper blocks, which leaves their cache and the logits undefined
};

class Tap {
public:
    Tap(const Ggml& ggml, size_t blocks, size_t width);
    Tap(const Tap&) = delete;

    // llama.cpp's cb_eval, with the tap as user data. A fault is kept for end() to throw.
    static bool callback(Tensor* node, bool asking, void* tap) noexcept;

    // The next pass, of three rows that are all outputs, only looks at the graph and fills layout().
    void begin_inspection();
    // One entry in each argument for each row. The last blocks keep only the rows that are outputs.
    void begin(std::vector<ScaledTerms> terms, std::vector<Projections> projections, const std::vector<bool>& outputs);
    void collect(Collection collection);  // after begin()
    void end();

    const Layout& layout() const { return layout_; }
    const std::vector<float>& readings(size_t row) const { return readings_.at(row); }
    const std::vector<bool>& open_gates(size_t row) const { return open_gates_.at(row); }  // by term

    // When off, plain additions, too, edit a copy of the rows.
    bool adds_in_graph() const { return add_in_graph_; }
    void add_in_graph(bool on) { add_in_graph_ = on, ++version_; }

    size_t bytes_fetched = 0;  // activations copied from a device to the host

private:
    struct Work {
        size_t nodes_seen = 0;
        bool added = false;      // its control-vector node has gone by
        bool needed = false;     // something must happen at this block
        bool visit = false;      // and it needs the rows on the host
        bool edits = false;      // which must then go back
        int collected_as = -1;   // its place in Collection::blocks
    };

    bool ask(Tensor* node);
    bool visit(Tensor* node);
    bool in_graph(const Term& term, size_t block) const;
    void plan();
    void point_at_operand(Tensor* node, size_t block);
    void edit_row(size_t block, size_t row, std::span<float> values);
    void edit_rows(size_t block, const std::vector<size_t>& rows, std::span<float> values);
    void edit_streams(size_t block, const std::vector<size_t>& rows, std::span<float> values);
    void gather(size_t place, std::span<float> values);
    const std::vector<size_t>& rows_of(Tensor* node, size_t block) const;

    const Ggml& ggml_;
    size_t width_;
    Layout layout_;
    std::vector<Block>& blocks_ = layout_.blocks;
    std::vector<std::list<Operand>> operands_;  // by block: one for each device that has run it

    std::vector<ScaledTerms> terms_;
    std::vector<Projections> projections_;
    std::vector<size_t> all_rows_, output_rows_;
    Collection collection_;
    std::vector<Work> work_;
    uint64_t version_ = 1;  // changes whenever the operands must
    bool uniform_ = true;   // every row has the same terms
    bool add_in_graph_ = true;
    bool inspecting_ = false;
    bool stopped_ = false;
    size_t asked_block_ = 0;
    std::string fault_;

    std::vector<std::vector<float>> readings_;
    std::vector<std::vector<bool>> open_gates_;
    std::vector<float> scratch_;
};

}  // namespace ggsteer
