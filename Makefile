# Every target prepares what it needs, so any of them can be the first command in a fresh clone.

# Set on the command line, as in `make images BASE=python:3.12-slim`.
BASE =
PROVIDER =
LIVE =
CONTEXT =
NAMESPACE =
IMAGE =
CHECK =
ROWS =
ROUNDS =
PEERS =
PYTHONS =
SUITES =
SETUP =
export BASE CONTEXT NAMESPACE IMAGE
# Otherwise each of the tests' many processes would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALL_BESIDE := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --upgrade --target

# Many tests spend their time waiting, so more workers than cores still pay. gVisor needs the cores itself.
WORKERS := $(if $(filter gvisor,$(PROVIDER)),1,4)
PYTEST := $(BIN)/pytest -q --numprocesses $(WORKERS) --dist worksteal $(if $(PROVIDER),--provider $(PROVIDER))

# A folder must be named for its conftest.py to print the table of providers. Three folders have targets of their own.
TESTS := $(filter-out %/stand_ins/ %/compatibility/ %/adapters/ %/real_model/ %/__pycache__/,$(wildcard tests/*/)) $(wildcard tests/test_*.py)

# The vendors run against stand-ins on loopback, unless LIVE=1.
VENDORS := e2b modal daytona
EVERY_PROVIDER := $(if $(PROVIDER),,$(addprefix --provider ,local docker remote $(VENDORS)))
ifneq ($(LIVE),)
ifneq ($(LIVE):$(words $(filter $(VENDORS),$(PROVIDER))),1:1)
$(error The real service costs money, so name it: LIVE=1 PROVIDER=e2b, modal or daytona)
endif
endif

# These two run on a throw-away engine, which takes its images from Docker.
OTHER_ENGINE := $(filter gvisor podman,$(PROVIDER))
CONFORMANCE := $(if $(OTHER_ENGINE),scripts/with_engine.sh $(PROVIDER)) $(PYTEST) tests/conformance \
	$(EVERY_PROVIDER) $(if $(LIVE),--live)
NEEDS := $(if $(OTHER_ENGINE),docker,$(if $(filter remote,$(PROVIDER)),local-image,$(if $(filter $(VENDORS),$(PROVIDER)),local,$(or $(PROVIDER),local docker local-image))))
ENGINES := $(if $(LIVE),,$(addprefix engine-,$(NEEDS)))

# Kubernetes runs on a throw-away node, which takes its image from Docker, unless CONTEXT names a cluster.
ifeq ($(PROVIDER),kubernetes)
CONFORMANCE := $(if $(CONTEXT),,scripts/with_cluster.sh) $(PYTEST) -m kubernetes \
	tests/conformance tests/sandboxes/providers/kubernetes tests/test_humaneval.py \
	$(if $(CONTEXT),--kube-context="$$CONTEXT" --kube-namespace="$$NAMESPACE" --kube-image="$$IMAGE")
ENGINES :=
ifneq ($(if $(CONTEXT),,$(NAMESPACE)$(IMAGE)),)
$(error NAMESPACE and IMAGE are for a cluster of your own, so name it: CONTEXT=name)
endif
else ifneq ($(CONTEXT),)
$(error CONTEXT names a Kubernetes cluster, so add PROVIDER=kubernetes)
endif

# Root and a plain user take different paths through every provider, and only root can test both.
ifeq ($(shell uname):$(shell id -u),Linux:0)
APT_AS_ROOT := "tests/sandboxes/session/test_users.py::test_root_installs_packages_with_apt_and_a_fork_has_them[local]"
AS_PLAIN_USER := $(BIN)/python scripts/as_plain_user.py $(PYTEST) -p no:cacheprovider $(APT_AS_ROOT) \
	--deselect tests/conformance/test_providers.py::TestConformance::test_c5_no_layer_has_a_shorter_timeout \
	tests/conformance/test_providers.py tests/sandboxes/providers \
	--ignore tests/sandboxes/providers/cloud --ignore tests/sandboxes/providers/kubernetes
WITH_SUBORDINATE_IDS := $(BIN)/python scripts/as_plain_user.py --subordinate-ids $(PYTEST) -p no:cacheprovider $(APT_AS_ROOT) \
	tests/sandboxes/providers/local/test_image_sandboxes.py tests/sandboxes/providers/local/test_image_layers.py
else
AS_PLAIN_USER := @echo "Skipping the second pass as another user: it needs root on Linux."; :
endif
# To save time, `make test-slow` leaves these out of that pass.
SAME_FOR_ANY_USER := TestLangChain or test_image_sources or test_manager_ or test_python_ or test_process_ or test_snapshot_ or test_stress_ or \
	test_s5_ or test_s6_ or test_s7_ or (TestConformance and docker and not (test_f or test_l5_ or test_l6_))
# `make test-slow` runs these cases on `remote`, and `make sandbox-test` runs them all.
REMOTE_SAMPLE := test_allow_ or test_secret_ or test_fork_has or test_forwarded_ or test_named_close or test_named_socket or \
	test_named_sandbox_keeps or test_s1_closing or test_s1_sandbox_ends_with or test_s2_cancelled or test_s3_removal or \
	test_l3_mounts or test_extend_can or test_graded or test_process_terminal or test_root_snapshot

.PHONY: bytecode help demo test test-slow test-compat test-adapters test-all test-pythons test-lowest test-vm test-model docs lint sandbox-test install-test dist bench scale soak images test-images image-tools engine-local engine-docker engine-local-image engine-software
# Two package installations at once would fight over one lock.
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-14s%s\n", $$1, $$2 }' Makefile

demo: $(INSTALLED) engine-local ## Chart a CSV with pandas in a sandbox and stop a runaway program; needs no key and no Docker
	$(BIN)/python examples/demo.py

test: lint bytecode $(ENGINES) ## Lint, then run the main suites on local and Docker
	$(PYTEST) $(TESTS) -m "not slow"

test-slow: bytecode docs $(INSTALLED)-older-e2b $(ENGINES) ## Run the tests that `make test` leaves out
	@scripts/ensure_tools.sh node javac gcc g++ chromium
	@scripts/install_langgraph_server.sh
	$(PYTEST) $(TESTS) -m slow
	$(if $(PROVIDER),,$(PYTEST) tests/conformance/test_providers.py --provider remote -k "$(REMOTE_SAMPLE)")
	$(AS_PLAIN_USER) -k "not ($(SAME_FOR_ANY_USER))"
	$(WITH_SUBORDINATE_IDS)

test-compat: bytecode engine-local-image engine-software ## Do everyday work in a plain container and in sandboxes, and compare
	$(BIN)/pytest -q tests/compatibility

test-adapters: $(INSTALLED) engine-local-image ## Run the adapters' tests and their frameworks' own suites, on Python 3.12
	scripts/with_frameworks.sh mypy --cache-dir .frameworks_cache/mypy sandyard/adapters/*.py
	scripts/with_frameworks.sh pytest -q --numprocesses $(WORKERS) --dist worksteal tests/adapters

test-all: test test-slow test-compat test-adapters ## Run every test that this machine can, naming those it skips

test-pythons: $(INSTALLED) engine-local-image ## Run the core suites on each supported Python; PYTHONS=host:guest or SUITES=names do less
	SUITES="$(SUITES)" WORKERS=$(WORKERS) scripts/pythons/test.sh $(PYTHONS)

test-lowest: $(INSTALLED) engine-local-image ## Run the core suites on the lowest versions that pyproject.toml allows
	SUITES="$(SUITES)" WORKERS=$(WORKERS) scripts/pythons/test.sh --lowest

test-vm: $(INSTALLED) ## Run conformance cases on Debian 13 under emulation, for about an hour; SETUP=name picks one
	@images/build.sh --missing python test-busybox
	scripts/vm/test.sh .vm_cache $(SETUP)

test-model: $(INSTALLED) engine-local ## Run the agent with a small real model behind llama.cpp; downloads both
	scripts/model/prepare.sh .model_cache
	REQUIRE_ENGINES=1 $(BIN)/pytest -q -rA tests/real_model

docs: $(INSTALLED)-docs ## Build the manual as a web site, in site/
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --quiet
	@echo "Open site/index.html in a browser."

lint: $(INSTALLED) ## Check style, formatting, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sandbox-test: bytecode $(ENGINES) ## Run the conformance suites on every provider; PROVIDER=name picks one
	$(CONFORMANCE)
	$(if $(filter-out local docker,$(PROVIDER)),,$(AS_PLAIN_USER))

install-test: $(INSTALLED) engine-local ## Try the wheel, a git install and the extras; CHECK=wheel picks one
	$(BIN)/python scripts/check_install.py $(CHECK)

dist: $(INSTALLED) ## Build the wheel and the source archive in dist/
	$(BIN)/python -m hatchling build

bench: bytecode engine-local ## Measure Sandyard beside Docker and its peers; ROWS=names, ROUNDS=n or PEERS=no do less
	@images/build.sh --missing python
	$(if $(filter no,$(PEERS)),,@benchmarks/peers/prepare.sh)
	$(BIN)/python -m benchmarks $(ROWS) $(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(filter no,$(PEERS)),--no-peers)

scale: bytecode engine-local ## Measure large batches, and 200 sandboxes at once
	@images/build.sh --missing python
	$(BIN)/python -m benchmarks.scale

soak: $(INSTALLED) $(ENGINES) ## Run many commands and sandboxes, and check that nothing leaks
	$(BIN)/python tests/soak.py

images: ## Build sandyard-python and sandyard-data from Debian's packages, or on BASE=image
	@images/build.sh python data

image-tools: ## Install skopeo and buildah, which images and Dockerfiles need on local
	@scripts/ensure_tools.sh skopeo buildah crun newuidmap

test-images: ## Build those of the tests' images that are missing
	@images/build.sh --missing python test-busybox test-entrypoint test-postgres test-user

# As an installation would have it, so that no test or benchmark pays for compiling.
bytecode: $(INSTALLED)
	@$(BIN)/python -m compileall -q sandyard

engine-local-image: engine-local engine-docker

engine-local engine-docker engine-local-image engine-software: engine-%:
	@scripts/prepare_engine.sh $*

$(INSTALLED): pyproject.toml constraints.txt
	@scripts/create_venv.sh $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check -e '.[dev]' -c constraints.txt
	@# pip would do this on one core, and for the packages' own tests too. A file that does not compile is never imported.
	@$(BIN)/python -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib || true
	@touch $@

$(INSTALLED)-docs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[docs]' -c constraints.txt
	@touch $@

# The OpenAI Agents SDK pins the first. The interpreter's SDK ignores E2B_SANDBOX_URL in 2.8.
$(INSTALLED)-older-e2b: $(INSTALLED)
	$(INSTALL_BESIDE) $(VENV)/older-e2b/2.31.0 e2b==2.31.0
	$(INSTALL_BESIDE) $(VENV)/older-e2b/2.45.1 e2b==2.45.1 e2b-code-interpreter==2.9.1
	@touch $@
