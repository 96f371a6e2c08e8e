// Holds back llama.cpp's log while a thread works for ggsteer. The rest of the process logs as it did before.
#pragma once

#include <string>

#include "core/ggml.h"

namespace ggsteer {

// Call once, with a resolver that knows llama.cpp's functions.
void install_log(const Resolver& resolve);

// Until release_log(), this thread's errors are kept and its other lines dropped.
void hold_log();
std::string release_log();

}  // namespace ggsteer
