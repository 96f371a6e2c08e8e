#include "core/log.h"

#include <utility>

namespace ggsteer {
namespace {

using LogCallback = void (*)(int level, const char* text, void* user);
constexpr int error_level = 4;
constexpr size_t most_kept = 4096;

LogCallback previous = nullptr;
void* previous_user = nullptr;
thread_local bool held = false;
thread_local std::string errors;

void sink(int level, const char* text, void*) noexcept {
    if (!held) {
        if (previous) previous(level, text, previous_user);
    } else if (level == error_level && errors.size() < most_kept) {
        errors += text;
    }
}

}  // namespace

void install_log(const Resolver& resolve) {
    void (*get)(LogCallback*, void**);
    void (*set)(LogCallback, void*);
    resolve_into(get, resolve, "llama_log_get");
    resolve_into(set, resolve, "llama_log_set");
    get(&previous, &previous_user);
    set(sink, nullptr);
}

void hold_log() { held = true; }

std::string release_log() {
    held = false;
    return std::exchange(errors, {});
}

}  // namespace ggsteer
