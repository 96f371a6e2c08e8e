#include "core/ggml.h"

#include <cstring>
#include <stdexcept>

namespace ggsteer {
namespace {

constexpr size_t longest_tensor_struct = 512;

// Where the struct at `tensor` holds `value`; 0 if it does not.
template <class Value>
size_t offset_of(const Tensor* tensor, Value value) {
    for (size_t offset = sizeof value; offset < longest_tensor_struct; offset += sizeof value) {
        if (std::memcmp(reinterpret_cast<const char*>(tensor) + offset, &value, sizeof value) == 0) return offset;
    }
    return 0;
}

template <class Field>
Field& field(Tensor* tensor, size_t offset) {
    return *reinterpret_cast<Field*>(reinterpret_cast<char*>(tensor) + offset);
}

}  // namespace

Ggml::Ggml(const Resolver& resolve) {
    resolve_into(init, resolve, "ggml_init");
    resolve_into(free, resolve, "ggml_free");
    resolve_into(new_tensor_2d, resolve, "ggml_new_tensor_2d");
    resolve_into(new_tensor_3d, resolve, "ggml_new_tensor_3d");
    resolve_into(set_name, resolve, "ggml_set_name");
    resolve_into(add, resolve, "ggml_add");
    resolve_into(name, resolve, "ggml_get_name");
    resolve_into(op, resolve, "ggml_op_desc");
    resolve_into(rows, resolve, "ggml_nrows");
    resolve_into(bytes, resolve, "ggml_nbytes");
    resolve_into(is_contiguous, resolve, "ggml_is_contiguous");
    resolve_into(data, resolve, "ggml_get_data");
    resolve_into(tensor_get, resolve, "ggml_backend_tensor_get");
    resolve_into(tensor_set, resolve, "ggml_backend_tensor_set");
    resolve_into(tensor_alloc, resolve, "ggml_backend_tensor_alloc");
    resolve_into(cpu_buffer_type, resolve, "ggml_backend_cpu_buffer_type");
    resolve_into(buffer_type, resolve, "ggml_backend_buffer_get_type");
    resolve_into(buffer_alloc, resolve, "ggml_backend_buft_alloc_buffer");
    resolve_into(buffer_free, resolve, "ggml_backend_buffer_free");
    resolve_into(buffer_base, resolve, "ggml_backend_buffer_get_base");
    resolve_into(buffer_is_host, resolve, "ggml_backend_buffer_is_host");

    alignas(64) char memory[8 * longest_tensor_struct] = {};
    TensorContext* context = init({sizeof memory, memory, true});
    Tensor* left = new_tensor_2d(context, f32, 7, 1);
    Tensor* right = new_tensor_2d(context, f32, 1, 1);
    Buffer* storage = buffer_alloc(cpu_buffer_type(), 64);
    tensor_alloc(storage, left, buffer_base(storage));
    second_operand_offset_ = offset_of(add(context, left, right), right);
    buffer_offset_ = offset_of(left, storage);
    extents_offset_ = offset_of(left, int64_t{7});
    buffer_free(storage);
    free(context);
    if (!second_operand_offset_ || !buffer_offset_ || !extents_offset_) {
        throw std::runtime_error("this build of ggml lays out its tensors in a way that ggsteer does not know");
    }
}

Tensor* Ggml::first_operand(Tensor* node) const { return field<Tensor*>(node, second_operand_offset_ - sizeof node); }

Tensor*& Ggml::second_operand(Tensor* node) const { return field<Tensor*>(node, second_operand_offset_); }

Buffer* Ggml::buffer(Tensor* tensor) const { return field<Buffer*>(tensor, buffer_offset_); }

size_t Ggml::extent(Tensor* tensor, size_t axis) const {
    return static_cast<size_t>(field<int64_t>(tensor, extents_offset_ + axis * sizeof(int64_t)));
}

}  // namespace ggsteer
