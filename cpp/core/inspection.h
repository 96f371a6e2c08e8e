// Finding each block's nodes in a model's graph, with no list of architectures.
#pragma once

#include <string>
#include <vector>

#include "core/ggml.h"

namespace ggsteer {

// llama.cpp's control vector for block N must begin with this number and then N times it, which is too small to steer.
constexpr float mark = -1.2345678e-29f;
constexpr size_t inspected_rows = 3;

struct Block {
    size_t nodes = 0;             // nodes that are named as its output; the last of them is the output
    bool adds_vector = false;     // llama.cpp adds its control vector in this block
    bool is_named_adder = false;  // and the node that does so is one of those
    std::string vector = {};      // the control vector's name, by which later passes find that node
};

struct Role {
    size_t block = 0;
    bool adds_vector = false;
    bool may_be_output = false;
};

struct Layout {
    std::vector<Block> blocks;
    size_t streams = 0;            // residual streams; 0 until a block has been seen
    bool streams_inside = false;   // an output is [width, streams, tokens] and not [width, tokens, streams]
    bool keeps_rows = false;       // the inspected rows went through in one pass
    bool selects_outputs = false;  // if not, llama.cpp gives right logits only where every row is an output
    bool has_unnamed_adder = false;
    std::vector<const char*> operations = {};  // of the nodes that matter, by ggml's own strings

    // Where no node is named as a block's output, the one that adds the control vector counts as that.
    Role role_of(const Ggml& ggml, Tensor* node) const;
};

// Such a node is inspected after it has run, since until then its operand may be on its way from another device.
bool may_be_marked(const Ggml& ggml, Tensor* node, size_t width);

// Notes one node of the inspected pass.
void inspect(const Ggml& ggml, Tensor* node, size_t width, Layout& layout);

}  // namespace ggsteer
