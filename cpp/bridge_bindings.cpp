// Python's view of llama.cpp's common library, which must be loaded first. The types are spelled out in _bridge.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bridge/sampler.h"
#include "bridge/session.h"
#include "build-info.h"
#include "fit.h"
#include "json-schema-to-grammar.h"
#include "log.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ggsteer;

namespace {

using Options = common_params_sampling;
using Text = const std::string&;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class Type>
Type* at(uintptr_t address) {
    return reinterpret_cast<Type*>(address);
}

void bind_chat(nb::module_& m) {
    nb::class_<Template>(m, "Template")
        .def(
            "__init__",
            [](Template* self, uintptr_t model, Text source, bool is_jinja, Text bos, Text eos) {
                new (self) Template(at<llama_model>(model), source, is_jinja, bos, eos);
            },
            "model"_a, "source"_a, "is_jinja"_a, "bos"_a, "eos"_a)
        .def_prop_ro("capabilities",
                     [](const Template& self) { return common_chat_templates_get_caps(self.native.get()).dump(); })
        .def_ro("can_think", &Template::can_think);

    nb::class_<Session>(m, "Session")
        .def(
            "__init__",
            [](Session* self, const Template& chat_template, Text messages, Text tools, Text tool_choice,
               Text json_schema, const std::map<std::string, std::string>& variables, bool thinks, bool continues,
               bool opens_reply, bool calls_in_parallel) {
                new (self) Session(chat_template, {messages, tools, tool_choice, json_schema, variables, thinks,
                                                   continues, opens_reply, calls_in_parallel});
            },
            "template"_a, "messages"_a, "tools"_a, "tool_choice"_a, "json_schema"_a, "variables"_a, "thinks"_a,
            "continues"_a, "opens_reply"_a, "calls_in_parallel"_a)
        .def_prop_ro("prompt",
                     [](const Session& session) {
                         std::vector<std::pair<std::string, bool>> parts;
                         for (const auto& part : session.native.prompt().parts) {
                             parts.emplace_back(part.text, part.is_input);
                         }
                         return parts;
                     })
        .def_prop_ro("opening", [](const Session& session) { return session.native.generation_prompt(); })
        .def_prop_ro("stops", [](const Session& session) { return session.native.additional_stops(); })
        .def_prop_ro("thinking_start", [](const Session& session) { return session.native.thinking_start_tag(); })
        .def_prop_ro("thinking_ends", [](const Session& session) { return session.native.thinking_end_tags(); })
        .def_prop_ro("markup",
                     [](const Session& session) {
                         Options options;
                         session.native.apply_sampling(options);
                         return options.preserved_tokens;
                     })
        .def_prop_ro("tool_calls",
                     [](const Session& session) {
                         std::vector<std::tuple<std::string, std::string, std::string>> calls;
                         for (const auto& call : session.native.msg().tool_calls) {
                             calls.emplace_back(call.name, call.arguments, call.id);
                         }
                         return calls;
                     })
        .def("feed", &Session::feed, "text"_a, "token"_a)
        .def("finish", &Session::finish);
}

void bind_sampling(nb::module_& m) {
    nb::class_<Options>(m, "Options")
        .def(nb::init<>())
        .def_rw("seed", &Options::seed)
        .def_rw("temperature", &Options::temp)
        .def_rw("top_k", &Options::top_k)
        .def_rw("top_p", &Options::top_p)
        .def_rw("min_p", &Options::min_p)
        .def_rw("min_keep", &Options::min_keep)
        .def_rw("typical_p", &Options::typ_p)
        .def_rw("top_n_sigma", &Options::top_n_sigma)
        .def_rw("repeat_last_n", &Options::penalty_last_n)
        .def_rw("repeat_penalty", &Options::penalty_repeat)
        .def_rw("frequency_penalty", &Options::penalty_freq)
        .def_rw("presence_penalty", &Options::penalty_present)
        .def_rw("dry_multiplier", &Options::dry_multiplier)
        .def_rw("dry_base", &Options::dry_base)
        .def_rw("dry_allowed_length", &Options::dry_allowed_length)
        .def_rw("dry_penalty_last_n", &Options::dry_penalty_last_n)
        .def_rw("dry_sequence_breakers", &Options::dry_sequence_breakers)
        .def_rw("xtc_probability", &Options::xtc_probability)
        .def_rw("xtc_threshold", &Options::xtc_threshold)
        .def_rw("dynatemp_range", &Options::dynatemp_range)
        .def_rw("dynatemp_exponent", &Options::dynatemp_exponent)
        .def_rw("mirostat", &Options::mirostat)
        .def_rw("mirostat_tau", &Options::mirostat_tau)
        .def_rw("mirostat_eta", &Options::mirostat_eta)
        .def_rw("adaptive_target", &Options::adaptive_target)
        .def_rw("adaptive_decay", &Options::adaptive_decay)
        .def_rw("reasoning_budget", &Options::reasoning_budget_tokens)
        .def_prop_rw(
            "samplers",
            [](const Options& options) {
                std::vector<std::string> names;
                for (const auto kind : options.samplers) names.push_back(common_sampler_type_to_str(kind));
                return names;
            },
            [](Options& options, const std::vector<std::string>& names) {
                options.samplers = common_sampler_types_from_names(names);
            })
        .def_prop_rw(
            "grammar", [](const Options& options) { return options.grammar.grammar; },
            [](Options& options, Text rules) { options.grammar = {COMMON_GRAMMAR_TYPE_USER, rules}; })
        .def("follow", follow_session, "session"_a);

    nb::class_<Sampler>(m, "Sampler")
        .def(
            "__init__",
            [](Sampler* self, uintptr_t model, const Options& options, const std::vector<llama_token>& prompt) {
                new (self) Sampler(at<llama_model>(model), options, prompt);
            },
            "model"_a, "options"_a, "prompt"_a)
        .def_prop_ro("chain", [](const Sampler& sampler) { return reinterpret_cast<uintptr_t>(sampler.chain()); })
        .def(
            "sample",
            [](Sampler& sampler, uintptr_t context, int row) {
                return sampler.sample(at<llama_context>(context), row);
            },
            "context"_a, "row"_a, Unlocked())
        .def("candidates", &Sampler::candidates, "most"_a)
        .def("accept", &Sampler::accept, "token"_a);

    m.def("schema_grammar", [](Text schema) { return json_schema_to_grammar(common_json::parse(schema)); }, "schema"_a);
}

}  // namespace

NB_MODULE(_bridge, m) {
    nb::set_leak_warnings(false);
    bind_chat(m);
    bind_sampling(m);
    m.def("silence", [] { common_log_set_verbosity_thold(-1); });
    m.def("build_info", llama_build_info);
    m.def("experts_pattern", [](int block) { return llm_ffn_block_regex(block, LLM_FFN_EXPS_REGEX); }, "block"_a);
    m.def(
        "fit",
        [](const std::vector<std::string>& paths, uintptr_t model, uintptr_t context, uintptr_t split,
           uintptr_t overrides, size_t margin, uint32_t least_context) {
            std::vector<size_t> margins(llama_max_devices(), margin);
            common_fit_params(paths, at<llama_model_params>(model), at<llama_context_params>(context), at<float>(split),
                              at<llama_model_tensor_buft_override>(overrides), margins.data(), least_context, nullptr,
                              GGML_LOG_LEVEL_ERROR);
        },
        "paths"_a, "model_params"_a, "context_params"_a, "split"_a, "overrides"_a, "margin"_a, "least_context"_a,
        Unlocked());
}
