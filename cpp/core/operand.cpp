#include "core/operand.h"

#include <bit>
#include <stdexcept>

namespace ggsteer {

Operand::~Operand() {
    if (buffer_) ggml_.buffer_free(buffer_);
}

void Operand::upload(std::span<const float> values, size_t width, size_t rows) {
    const size_t size = values.size_bytes();
    if (size > capacity_) {
        const size_t capacity = std::bit_ceil(size);
        Buffer* larger = ggml_.buffer_alloc(type_, capacity);
        if (!larger) throw std::runtime_error("the device has no memory left for the steering");
        if (buffer_) ggml_.buffer_free(buffer_);
        buffer_ = larger;
        capacity_ = capacity;
    }
    if (!tensor_ || ggml_.bytes(tensor_) != size || ggml_.extent(tensor_, 1) != rows) {
        // The tensor lives in memory_, so it outlasts the context that lays it out.
        TensorContext* context = ggml_.init({sizeof memory_, memory_, true});
        tensor_ = ggml_.new_tensor_3d(context, Ggml::f32, static_cast<int64_t>(width), static_cast<int64_t>(rows),
                                      static_cast<int64_t>(values.size() / width / rows));
        ggml_.set_name(tensor_, name_.c_str());
        ggml_.free(context);
        ggml_.tensor_alloc(buffer_, tensor_, ggml_.buffer_base(buffer_));
    }
    ggml_.tensor_set(tensor_, values.data(), 0, size);
}

}  // namespace ggsteer
