// Runs the tap under ggml's real scheduler, in a toy model whose blocks double their input.
// Usage: core_tests PATH_TO_LIBLLAMA
#include "core/tap.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <stdexcept>

#include "core/sample.h"

using namespace ggsteer;

namespace {

constexpr size_t blocks = 3, width = 19;
void* library = nullptr;
int passed = 0, failed = 0;

void* resolve(const std::string& name) {
    void* address = dlsym(library, name.c_str());
    if (!address) throw std::runtime_error("no symbol " + name);
    return address;
}

template <class Result = void*, class... Arguments>
Result call(const char* name, Arguments... arguments) {
    return reinterpret_cast<Result (*)(Arguments...)>(resolve(name))(arguments...);
}

void check(bool holds, const char* what) {
    ++(holds ? passed : failed);
    if (!holds) std::printf("FAILED: %s\n", what);
}

template <class Action>
bool throws(Action action) {
    try {
        action();
    } catch (const std::exception&) {
        return true;
    }
    return false;
}

bool close(const std::vector<float>& a, const std::vector<float>& b) {
    return std::ranges::equal(a, b, [](float x, float y) { return std::abs(x - y) <= 1e-3f * (1 + std::abs(y)); });
}

std::vector<float> noise(std::mt19937& random, size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, 0.3f)(random);
    return values;
}

// As in llama.cpp, every block but the first ends by adding a one-row control vector.
std::vector<float> forward(const Ggml& ggml, Tap& tap, std::vector<float> values, bool marked = false) {
    TensorContext* constants = ggml.init({1 << 16, nullptr, true});
    Tensor* node = ggml.new_tensor_2d(constants, Ggml::f32, width, static_cast<int64_t>(values.size() / width));
    std::vector<Tensor*> vectors(blocks);
    for (auto& vector : vectors) vector = ggml.new_tensor_2d(constants, Ggml::f32, width, 1);
    auto* buffer = call<Buffer*>("ggml_backend_alloc_ctx_tensors_from_buft", constants, ggml.cpu_buffer_type());
    call<void>("ggml_backend_buffer_clear", buffer, uint8_t{0});
    ggml.tensor_set(node, values.data(), 0, values.size() * sizeof(float));

    TensorContext* context = ggml.init({1 << 20, nullptr, true});
    for (size_t block = 0; block < blocks; ++block) {
        node = call<Tensor*>("ggml_scale", context, node, 2.0f);
        const float marks[] = {mark, mark * static_cast<float>(block)};
        if (marked) ggml.tensor_set(vectors[block], marks, 0, sizeof marks);
        if (block > 0) node = ggml.add(context, node, vectors[block]);
        call("ggml_set_name", node, ("l_out-" + std::to_string(block)).c_str());
    }
    void* graph = call("ggml_new_graph", context);
    call<void>("ggml_build_forward_expand", graph, node);
    void* backend = call("ggml_backend_cpu_init");
    call<void>("ggml_backend_cpu_set_n_threads", backend, 1);
    void* scheduler =
        call("ggml_backend_sched_new", &backend, static_cast<void*>(nullptr), 1, size_t{256}, false, false);
    call<void>("ggml_backend_sched_set_eval_callback", scheduler, &Tap::callback, &tap);
    call<int>("ggml_backend_sched_graph_compute", scheduler, graph);
    ggml.tensor_get(node, values.data(), 0, values.size() * sizeof(float));

    call<void>("ggml_backend_sched_free", scheduler);
    call<void>("ggml_backend_free", backend);
    ggml.free(context);
    ggml.buffer_free(buffer);
    ggml.free(constants);
    return values;
}

void begin(Tap& tap, const std::vector<ScaledTerms>& terms, const Projections& projections = {}) {
    tap.begin(terms, std::vector<Projections>(terms.size(), projections), std::vector<bool>(terms.size(), true));
}

void test_random_passes(const Ggml& ggml, Tap& tap) {
    std::mt19937 random(1);
    for (int pass = 0; pass < 60; ++pass) {
        const size_t rows = 1 + random() % 40;
        const auto input = noise(random, rows * width);
        const auto projection = std::make_shared<Projection>(Projection{blocks - 1, noise(random, width), 0.5f});
        std::vector<ScaledTerms> terms(rows);
        std::vector<float> expected = input, readings, expected_readings;
        for (size_t row = 0; row < rows; ++row) {
            auto term = std::make_shared<Term>(Term{static_cast<Operator>(pass % 2 ? 0 : random() % 3), {}, false, {}});
            const float strength = noise(random, 1)[0];
            float* h = &expected[row * width];
            for (size_t block = 0; block < blocks; ++block) {
                const auto v = noise(random, width);
                term->edits.push_back({v, -0.1f, 0.2f});
                float along = 0;
                for (size_t i = 0; i < width; ++i) along += (h[i] *= 2) * v[i];
                const float amounts[] = {1, along > 0 ? 1.0f : -1.0f, std::fmin(std::fmax(along, -0.1f), 0.2f) - along};
                for (size_t i = 0; i < width; ++i) h[i] += strength * amounts[static_cast<int>(term->op)] * v[i];
            }
            terms[row] = {{term, strength}};
            expected_readings.push_back(0.5f);
            for (size_t i = 0; i < width; ++i) expected_readings[row] += h[i] * projection->direction[i];
        }
        tap.add_in_graph(pass % 3 != 0);
        begin(tap, terms, {projection});
        const auto actual = forward(ggml, tap, input);
        tap.end();
        for (size_t row = 0; row < rows; ++row) readings.push_back(tap.readings(row)[0]);
        check(close(actual, expected) && close(readings, expected_readings),
              "each row gets its own edits and readings");
    }
}

void test_collection(const Ggml& ggml, Tap& tap) {
    std::vector<float> sums(2 * width, 0);
    begin(tap, std::vector<ScaledTerms>(2));
    tap.collect({{0, 1}, sums, {{0, 0, 0.5f}, {1, 0, 1.0f}}, {{0, 0, 1.0f}}, true});
    const auto output = forward(ggml, tap, std::vector<float>(2 * width, 1));
    tap.end();
    check(sums.front() == 3 && sums.back() == 9, "feedback reaches the next block");
    check(output.back() != 8, "the last block is skipped");
}

void test_faults(const Ggml& ggml, Tap& tap) {
    const auto narrow = std::make_shared<Term>(Term{Operator::add, {{{1.0f}, 0, 0}}, false, {}});
    check(throws([&] { begin(tap, {{{narrow, 1.0f}}}); }), "a narrow term is refused");
    std::vector<float> sums(width);
    begin(tap, std::vector<ScaledTerms>(1));
    check(throws([&] { tap.collect({{0}, sums, {{0, 1, 1.0f}}, {}, false}); }), "a stray link is refused");

    begin(tap, std::vector<ScaledTerms>(2),
          {std::make_shared<Projection>(Projection{1, std::vector<float>(width), 0})});
    check(!throws([&] { forward(ggml, tap, std::vector<float>(5 * width)); }), "no exception crosses the callback");
    check(throws([&] { tap.end(); }), "a wrong number of rows is reported afterwards");
}

void test_sampling_head() {
    std::mt19937 random(2);
    for (const size_t top_k : {1, 7, 40, 2000}) {
        auto logits = noise(random, 1001);
        auto last_of_top_k = [](void* k, Candidates* list) {
            std::ranges::sort(std::span(list->data, list->size), std::ranges::greater(), &Candidate::logit);
            list->selected = static_cast<int64_t>(std::min(*static_cast<size_t*>(k), list->size)) - 1;
        };
        size_t k = top_k;
        const float chosen = logits[static_cast<size_t>(sample_head(last_of_top_k, &k, logits, top_k))];
        std::ranges::sort(logits, std::ranges::greater());
        check(chosen == logits[std::min(top_k, logits.size()) - 1], "the head holds the k largest logits");
    }
}

}  // namespace

int main(int count, char** arguments) {
    library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
    if (!library) return std::puts("usage: core_tests PATH_TO_LIBLLAMA"), 2;
    const Ggml ggml(resolve);
    Tap tap(ggml, blocks, width);
    tap.begin_inspection();
    forward(ggml, tap, std::vector<float>(3 * width), true);
    check(!tap.layout().blocks[0].adds_vector && tap.layout().blocks[1].adds_vector,
          "the inspection finds the control vector's nodes");
    test_sampling_head();
    test_faults(ggml, tap);
    test_random_passes(ggml, tap);
    test_collection(ggml, tap);
    std::printf("core: %d passed, %d failed\n", passed, failed);
    return failed != 0;
}
