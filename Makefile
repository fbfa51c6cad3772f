# Every target sets up what it needs, in virtual environments named .venv-*.
#
#   make demo                   the main job, on two real processes
#   make test                   the checks, and the tests in every environment
#   make test BACKEND=paddle    one of them: none, torch, paddle, mindspore, all, devices, flax or extras
#   make test-libraries         the model libraries that need other versions of transformers or NumPy
#   make lint                   ruff, mypy and import-linter
#   make docs                   the manual as a site, in build/site
#   make zoo                    compare with plain construction, over many published architectures
#   make matrix                 each adapter's suite on each supported version; needs micromamba
#   make bench                  the benchmarks
#   make compare ARGS="A B"     the weights that two commits give for fresh random programs
#
# ARGS goes to pytest, the zoo or the benchmarks, as in `make test BACKEND=torch ARGS="-k ties"`.

PYTHON ?= python3
JOBS ?= 2
FRAMEWORKS := torch mindspore paddle
BACKENDS := torch none mindspore paddle all devices flax extras

# Python compiles the few modules that are imported, so pip need not compile them all.
INSTALL := -m pip install -qq --no-compile --disable-pip-version-check
unexport PYTHONDONTWRITEBYTECODE

PARALLEL := --no-print-directory --jobs=$(JOBS) $(if $(filter output-sync,$(.FEATURES)),--output-sync)

ifneq ($(filter-out $(BACKENDS),$(BACKEND)),)
$(error BACKEND must be one of: $(BACKENDS))
endif

.PHONY: help demo test test-libraries lint docs zoo compare matrix oldest bench clean
.PHONY: $(BACKENDS:%=test-%)

help:
	@sed -n '/^$$/q; s/^# \{0,1\}//p' Makefile

demo: .venv-torch/ready
	.venv-torch/bin/python examples/demo.py
	.venv-torch/bin/python examples/pretrained_lora.py

zoo: .venv-zoo/ready
	.venv-zoo/bin/python -m zoo $(ARGS)

compare: .venv-all/ready
	.venv-all/bin/python -m tests.programs.compare $(ARGS)

matrix: .venv-none/ready
	.venv-none/bin/python .ci/matrix.py $(ARGS)

oldest: .venv-none/ready
	.venv-none/bin/python .ci/matrix.py torch-2.6

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

docs: .venv-docs/ready
	.venv-docs/bin/python -m mkdocs build

lint: .venv-lint/ready
	.venv-lint/bin/ruff check
	.venv-lint/bin/ruff format --check
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports --no-logo

test:
ifdef BACKEND
	@$(MAKE) --no-print-directory $(BACKEND:%=test-%)
else
	@$(MAKE) --no-print-directory .venv-torch/ready  # Its suite is the longest, and must start first.
	@$(MAKE) $(PARALLEL) --keep-going $(BACKENDS:%=test-%) $(ALSO) lint docs
	@echo "All checks and tests passed."
endif

# Idle threads would otherwise spin, on the core that the other job needs.
$(BACKENDS:%=test-%) oldest: export OMP_WAIT_POLICY = PASSIVE

# Each environment runs the tests that prove something new in it. conftest.py sets the markers.
test-none: .venv-none/ready
	HYPERINIT_TEST_BACKENDS=none .venv-none/bin/python -m pytest -q $(ARGS)

$(FRAMEWORKS:%=test-%): test-%: .venv-%/ready
	HYPERINIT_TEST_BACKENDS=$* .venv-$*/bin/python -m pytest -q -m backend $(ARGS)

# The command for a GPU, which without one runs tests/devices on a simulated accelerator.
test-devices: .venv-torch/ready
	.venv-torch/bin/python -m benchmarks.gpu --rounds 1

test-all: .venv-all/ready
	HYPERINIT_TEST_BACKENDS=torch,mindspore,paddle,keras .venv-all/bin/python -m pytest -q -m together $(ARGS)

test-flax: .venv-flax/ready
	HYPERINIT_TEST_BACKENDS=torch,flax .venv-flax/bin/python -m pytest -q examples/hyperinit-flax $(ARGS)

EXTRAS_TESTS := tests/checkpoint/formats/test_trainers.py tests/checkpoint/loading/test_torchao.py \
	tests/libraries/test_diffusers.py tests/platforms/torch/test_other_engines.py
test-extras: .venv-extras/ready
	HYPERINIT_TEST_BACKENDS=torch .venv-extras/bin/python -m pytest -q $(EXTRAS_TESTS) $(ARGS)

# Libraries that need other versions of transformers or NumPy. Each gets a process of its own.
# The shared huggingface_hub declares a pytest plugin that the older one lacks.
OLDER := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-older/bin/python -m pytest -q $(ARGS)
test-libraries: .venv-older/ready .venv-paddleformers/ready
	HYPERINIT_TEST_BACKENDS=torch $(OLDER) tests/libraries/test_transformers.py tests/libraries/test_from_pretrained.py
	HYPERINIT_TEST_BACKENDS=paddle $(OLDER) tests/libraries/test_paddlenlp.py
	HYPERINIT_TEST_BACKENDS=mindspore $(OLDER) tests/libraries/test_mindone.py
	HYPERINIT_TEST_BACKENDS=paddle PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-paddleformers/bin/python -m pytest -q $(ARGS) tests/libraries/test_paddleformers.py

clean:
	rm -rf .venv-* build dist wheelhouse

.venv-none/ready: pyproject.toml setup.py $(wildcard hyperinit/core/random/kernel/*.[ch])
	$(PYTHON) -m venv .venv-none
	.venv-none/bin/python $(INSTALL) "pip>=25.1"
	.venv-none/bin/python $(INSTALL) --group none --editable .
	@touch $@

# $(call extend,NAME,OTHERS) makes an environment that sees the packages of others, so that nothing
# is installed twice. pip still resolves its whole group, and installs here whatever does not fit.
define extend
	$(PYTHON) -m venv --without-pip .venv-$1
	@.venv-$1/bin/python .ci/share_packages.py $(2:%=.venv-%)
	.venv-$1/bin/python $(INSTALL) --group $1
endef

# timm's own requirements would bring torchvision, which its models do not need.
.venv-torch/ready: pyproject.toml | .venv-none/ready
	$(call extend,torch,none)
	.venv-torch/bin/python $(INSTALL) --no-deps timm==1.0.32
	@touch $@

.venv-mindspore/ready .venv-paddle/ready .venv-lint/ready .venv-docs/ready: .venv-%/ready: pyproject.toml | .venv-none/ready
	$(call extend,$*,none)
	@touch $@

.venv-all/ready: $(FRAMEWORKS:%=.venv-%/ready) examples/hyperinit-keras/pyproject.toml
	$(call extend,all,$(FRAMEWORKS) none)
	.venv-all/bin/python $(INSTALL) --editable examples/hyperinit-keras
	@touch $@

.venv-flax/ready: .venv-torch/ready examples/hyperinit-flax/pyproject.toml
	$(call extend,flax,torch none)
	.venv-flax/bin/python $(INSTALL) --editable examples/hyperinit-flax
	@touch $@

.venv-extras/ready: .venv-torch/ready
	$(call extend,extras,torch none)
	@touch $@

# These libraries ask for much that their models do not need, and for versions that conflict.
.venv-older/ready: $(FRAMEWORKS:%=.venv-%/ready)
	$(call extend,older,$(FRAMEWORKS) none)
	.venv-older/bin/python $(INSTALL) --no-deps mindcv==0.3.0 mindone==0.5.0 paddlenlp==3.0.0b4
	@touch $@

.venv-paddleformers/ready: .venv-torch/ready .venv-paddle/ready
	$(call extend,paddleformers,torch paddle none)
	.venv-paddleformers/bin/python $(INSTALL) --no-deps paddleformers==1.2.0
	@touch $@

.venv-zoo/ready: $(FRAMEWORKS:%=.venv-%/ready)
	$(call extend,zoo,$(FRAMEWORKS) none)
	@touch $@

.venv-bench/ready: $(FRAMEWORKS:%=.venv-%/ready)
	$(call extend,bench,$(FRAMEWORKS) none)
	@touch $@
