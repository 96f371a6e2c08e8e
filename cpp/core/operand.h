// A tensor with a row for each token, on a block's device, that stands in for llama.cpp's one-row control vector.
#pragma once

#include <span>
#include <string>
#include <utility>

#include "core/ggml.h"

namespace ggsteer {

class Operand {
public:
    Operand(const Ggml& ggml, BufferType* type, std::string name) : ggml_(ggml), type_(type), name_(std::move(name)) {}
    Operand(const Operand&) = delete;
    ~Operand();

    // As [width, rows, the rest].
    void upload(std::span<const float> values, size_t width, size_t rows);

    // The address never changes, because a graph that llama.cpp reuses still points here.
    Tensor* tensor() const { return tensor_; }
    BufferType* type() const { return type_; }

    uint64_t version = 0;  // of the steering that was uploaded last

private:
    const Ggml& ggml_;
    BufferType* type_;
    std::string name_;
    Buffer* buffer_ = nullptr;
    size_t capacity_ = 0;
    Tensor* tensor_ = nullptr;
    alignas(64) char memory_[1024];
};

}  // namespace ggsteer
