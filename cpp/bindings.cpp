// Python's view of the core. The types are spelled out in python/ggsteer/backends/llama/_tap.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/log.h"
#include "core/sample.h"
#include "core/tap.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ggsteer;

namespace {

using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Sums = nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Links = std::vector<std::tuple<size_t, size_t, float>>;
using Addresses = std::function<uintptr_t(const std::string&)>;

std::vector<float> copy_of(const Floats& values) { return {values.data(), values.data() + values.size()}; }

std::vector<Collection::Link> links_of(const Links& links) {
    std::vector<Collection::Link> result;
    result.reserve(links.size());
    for (const auto& [row, target, weight] : links) result.push_back({row, target, weight});
    return result;
}

Resolver resolver_of(const Addresses& address) {
    return [&address](const std::string& name) { return reinterpret_cast<void*>(address(name)); };
}

}  // namespace

NB_MODULE(_tap, m) {
    nb::set_leak_warnings(false);  // a model that is still open at exit is no fault

    m.def("install_log", [](const Addresses& address) { install_log(resolver_of(address)); }, "address"_a);
    m.def("hold_log", hold_log);
    m.def("release_log", [] {
        const std::string errors = release_log();
        return nb::bytes(errors.data(), errors.size());
    });

    m.def(
        "sample_head",
        [](uintptr_t apply, uintptr_t sampler, const Floats& logits, size_t top_k) {
            return sample_head(reinterpret_cast<ApplySampler>(apply), reinterpret_cast<void*>(sampler),
                               {logits.data(), logits.size()}, top_k);
        },
        "apply"_a, "sampler"_a, "logits"_a, "top_k"_a);

    nb::class_<Ggml>(m, "Ggml").def(
        "__init__", [](Ggml* self, const Addresses& address) { new (self) Ggml(resolver_of(address)); }, "address"_a);

    nb::class_<Projection>(m, "Projection").def(
        "__init__",
        [](Projection* self, size_t block, const Floats& direction, float bias) {
            new (self) Projection{block, copy_of(direction), bias};
        },
        "block"_a, "direction"_a, "bias"_a);

    nb::enum_<Operator>(m, "Operator")
        .value("add", Operator::add)
        .value("piecewise", Operator::piecewise)
        .value("confine", Operator::confine);

    nb::class_<Term>(m, "Term", nb::is_weak_referenceable())
        .def(
            "__init__",
            [](Term* self, Operator op, const std::map<size_t, std::tuple<Floats, float, float>>& edits,
               bool keep_norm, std::optional<Projection> gate) {
                Term term{op, {}, keep_norm, std::move(gate)};
                for (const auto& [block, edit] : edits) {
                    term.edits.resize(block + 1);
                    term.edits[block] = {copy_of(std::get<0>(edit)), std::get<1>(edit), std::get<2>(edit)};
                }
                new (self) Term(std::move(term));
            },
            "operator"_a, "edits"_a, "keep_norm"_a, "gate"_a.none());

    nb::class_<Block>(m, "Block").def_ro("adds_vector", &Block::adds_vector);

    m.attr("MARK") = mark;
    nb::class_<Layout>(m, "Layout")
        .def_ro("blocks", &Layout::blocks)
        .def_ro("keeps_rows", &Layout::keeps_rows)
        .def_ro("selects_outputs", &Layout::selects_outputs);

    nb::class_<Tap>(m, "Tap")
        .def(nb::init<const Ggml&, size_t, size_t>(), "ggml"_a, "blocks"_a, "width"_a, nb::keep_alive<1, 2>())
        .def_prop_ro("callback", [](const Tap&) { return reinterpret_cast<uintptr_t>(&Tap::callback); })
        .def_prop_ro("address", [](const Tap& tap) { return reinterpret_cast<uintptr_t>(&tap); })
        .def_prop_ro("layout", &Tap::layout, nb::rv_policy::copy)
        .def_prop_rw("add_in_graph", &Tap::adds_in_graph, &Tap::add_in_graph)
        .def_ro("bytes_fetched", &Tap::bytes_fetched)
        .def("begin_inspection", &Tap::begin_inspection)
        .def("begin", &Tap::begin, "terms"_a, "projections"_a, "outputs"_a)
        .def(
            "collect",
            [](Tap& tap, std::vector<size_t> blocks, const Sums& sums, const Links& reads, const Links& feedback,
               bool stop_early) {
                tap.collect(
                    {std::move(blocks), {sums.data(), sums.size()}, links_of(reads), links_of(feedback), stop_early});
            },
            "blocks"_a, "sums"_a.noconvert(), "reads"_a, "feedback"_a, "stop_early"_a)
        .def("end", &Tap::end)
        .def("readings", &Tap::readings, "row"_a)
        .def("open_gates", &Tap::open_gates, "row"_a);
}
