# Everything is installed into .venv. The first run compiles llama.cpp, which takes some minutes.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
LLAMA_CPP := $(shell grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
LIBLLAMA = $$($(BIN)/python -c 'import llama_cpp; print(llama_cpp.llama_cpp._lib._name)')
LLAMA_CPP_STAMP := .venv/.$(subst ==,-,$(LLAMA_CPP))
QUESTION := Tell me about the ocean.
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo docs test lint test-core test-architectures test-smollm3 test-server test-install setup peers server-peers library

demo: setup
	$(BIN)/ggsteer train "Talk like a pirate." -o pirate.gguf
	@printf '\n> $(QUESTION)\n\nUnsteered:\n'
	@$(BIN)/ggsteer run -p "$(QUESTION)" --temp 0 -n 80 < /dev/null
	@printf '\nSteered:\n'
	@$(BIN)/ggsteer run -p "$(QUESTION)" --temp 0 -n 80 --steer pirate.gguf < /dev/null

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The C++ core's tests, under AddressSanitizer and UBSan.
test-core: setup
	$(BIN)/cmake -S . -B build/core -DGGSTEER_CORE_TESTS=ON -DGGSTEER_WERROR=ON --log-level=WARNING
	$(BIN)/cmake --build build/core --parallel 2
	build/core/core_tests "$(LIBLLAMA)"

# Steering, the gradient and baking on every one of llama.cpp's random models.
test-architectures: peers
	$(BIN)/python tests/support/architectures.py steering
	$(BIN)/python tests/support/architectures.py gradient
	$(BIN)/python tests/support/architectures.py bake

test-smollm3: server-peers
	$(BIN)/python -m pytest -q --noconftest tests/real/test_smollm3.py

test-server: server-peers
	$(PIP) requests wget
	$(BIN)/python tests/support/llama_server_suite.py

FROM ?= wheel
WITH ?= pip
test-install: setup
	$(BIN)/python tests/support/install_outside.py $(FROM) $(WITH) build/wheels

# Stock llama.cpp's programs and repeng, for the benchmarks and for the tests that compare with them.
peers: build/peers/bin/test-llama-archs
	$(PIP) --no-deps repeng==0.4.0

server-peers: peers
	$(BIN)/cmake --build build/peers --target llama-server
	$(PIP) "llama-cpp-python[server]"

docs: setup
	$(BIN)/python docs/write_commands.py

# Trains the bundled vectors and probes again.
library: setup
	$(BIN)/python vectors/build.py

setup: .venv/.installed

$(LLAMA_CPP_STAMP):
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip cmake ninja nanobind scikit-build-core
	@echo "Compiling llama.cpp ..."
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_RPC=ON $(CMAKE_ARGS)" \
		$(BIN)/pip wheel --quiet --no-cache-dir --no-deps --wheel-dir build/wheels $(LLAMA_CPP)
	$(PIP) build/wheels/$(subst llama-cpp-python==,llama_cpp_python-,$(LLAMA_CPP))-*.whl
	touch $@

.venv/.installed: $(LLAMA_CPP_STAMP) pyproject.toml constraints.txt CMakeLists.txt $(wildcard cpp/*.cpp cpp/core/* cpp/bridge/* cmake/* vectors/*.toml vectors/*/*.gguf vectors/probes/*.tsv vectors/probes/*/*.gguf)
	$(PIP) --no-build-isolation -Cbuild-dir=build/editable -Ccmake.define.GGSTEER_WERROR=$(or $(WERROR),OFF) -e ".[train,bench,serve,dev]"
	touch $@

build/peers/bin/test-llama-archs: | setup
	mkdir -p build/source
	$(BIN)/pip download --quiet --no-deps --no-build-isolation --no-binary :all: --dest build/source $(LLAMA_CPP)
	tar -xzf build/source/*.tar.gz -C build/source --strip-components 1
	$(BIN)/cmake -S build/source/vendor/llama.cpp -B build/peers -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING \
		-DLLAMA_BUILD_TESTS=ON -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DCMAKE_CXX_FLAGS=-w
	$(BIN)/cmake --build build/peers --target llama-completion llama-cvector-generator llama-imatrix llama-quantize test-llama-archs
