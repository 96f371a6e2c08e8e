// The part of ggml that the tap calls, taken at run time from the library that llama.cpp already loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace ggsteer {

struct Tensor;
struct TensorContext;
struct Buffer;
struct BufferType;

// Returns the address of a ggml function, or throws.
using Resolver = std::function<void*(const std::string&)>;

template <class Function>
void resolve_into(Function& function, const Resolver& resolve, const char* name) {
    function = reinterpret_cast<Function>(resolve(name));
}

class Ggml {
public:
    struct InitParams {
        size_t size;
        void* memory;
        bool no_alloc;
    };
    static constexpr int f32 = 0;

    explicit Ggml(const Resolver& resolve);

    TensorContext* (*init)(InitParams);
    void (*free)(TensorContext*);
    Tensor* (*new_tensor_2d)(TensorContext*, int type, int64_t width, int64_t rows);
    Tensor* (*new_tensor_3d)(TensorContext*, int type, int64_t width, int64_t rows, int64_t planes);
    Tensor* (*add)(TensorContext*, Tensor*, Tensor*);
    const char* (*name)(const Tensor*);
    Tensor* (*set_name)(Tensor*, const char*);
    const char* (*op)(const Tensor*);
    int64_t (*rows)(const Tensor*);
    size_t (*bytes)(const Tensor*);
    bool (*is_contiguous)(const Tensor*);
    void* (*data)(const Tensor*);
    void (*tensor_get)(const Tensor*, void* to, size_t offset, size_t size);
    void (*tensor_set)(Tensor*, const void* from, size_t offset, size_t size);
    int (*tensor_alloc)(Buffer*, Tensor*, void* address);
    BufferType* (*cpu_buffer_type)();
    BufferType* (*buffer_type)(Buffer*);
    Buffer* (*buffer_alloc)(BufferType*, size_t size);
    void (*buffer_free)(Buffer*);
    void* (*buffer_base)(Buffer*);
    bool (*buffer_is_host)(Buffer*);

    // ggml has no accessors for these fields; their offsets are found at start-up.
    Tensor* first_operand(Tensor* node) const;
    Tensor*& second_operand(Tensor* node) const;
    Buffer* buffer(Tensor* tensor) const;
    size_t extent(Tensor* tensor, size_t axis) const;

private:
    size_t second_operand_offset_ = 0;
    size_t buffer_offset_ = 0;
    size_t extents_offset_ = 0;
};

}  // namespace ggsteer
