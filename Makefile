PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH):/usr/sbin
SLURM := slurmctld slurmd slurm-client munge slurmdbd mariadb-server slurm-wlm-jwt-plugin python3-mpi4py libpmix-dev iproute2
# The tests start hundreds of interpreters, which must not each compile their imports anew.
PYTEST := env -u PYTHONDONTWRITEBYTECODE pytest --numprocesses 6 --dist worksteal
USUAL := -m 'not (software or frameworks or guest)'
SNAKEMAKES ?= 8.20.0 8.30.0 9.0.0 9.11.9 9.16.3
OLDEST := .venv-snakemake-$(firstword $(SNAKEMAKES))

.PHONY: demo test lint benchmark simulate simulate-places soak test-quick test-oldest test-snakemake-versions test-slurm-versions test-guest test-software test-frameworks slurm fuse oldest

demo: $(VENV)/.example
	cd example_workflow && rm -rf results && \
	if command -v slurmctld && command -v slurmd && command -v munged; then \
		snakemake-gpu sandbox -- snakemake --profile profiles/slurm --quiet rules progress; \
	elif [ "$$(nvidia-smi -L 2>/dev/null | wc -l)" -ge 2 ]; then \
		snakemake --profile profiles/local --quiet rules progress; \
	elif nvidia-smi -L >/dev/null 2>&1; then \
		snakemake --profile profiles/local --set-resources train_data_parallel:gpus=1 \
			train_data_parallel:gpus_per_task=None --quiet rules progress; \
	else \
		snakemake --profile profiles/local --gpu-devices 0,1,2,3 --quiet rules progress; \
	fi
	cd example_workflow && snakemake-gpu status --all && snakemake-gpu report

test: $(VENV)/.dev slurm fuse
	$(PYTEST) $(USUAL) $(ARGS)

test-quick: $(VENV)/.dev
	$(PYTEST) -m 'not (slurm or lsf or long_wait or software or frameworks or guest)' $(ARGS)

# The newest Snakemake is the one that `make test` gets.
test-oldest: oldest slurm
	PATH="$(CURDIR)/$(OLDEST)/bin:$$PATH" pytest tests/end_to_end/test_example.py::test_on_slurm

oldest: $(OLDEST)/.installed

test-snakemake-versions: $(SNAKEMAKES:%=.venv-snakemake-%/.installed) slurm fuse
	for version in $(SNAKEMAKES); do \
		PATH="$(CURDIR)/.venv-snakemake-$$version/bin:$$PATH" $(PYTEST) $(USUAL) $(ARGS) || failed="$$failed $$version"; \
	done; test -z "$$failed" || { echo "Failed on Snakemake$$failed"; exit 1; }

lint: $(VENV)/.dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache

benchmark: $(VENV)/.dev .venv-official/.installed slurm
	python -m benchmarks.compare $(ARGS)
	python -m benchmarks.overheads
	python -m benchmarks.polling

simulate: $(VENV)/.dev
	python -m benchmarks.simulate $(ARGS)

simulate-places: $(VENV)/.dev
	python -m benchmarks.places $(ARGS)

soak: $(VENV)/.dev slurm
	python -m tests.soak $(ARGS)

test-slurm-versions:
	tools/test-slurm-versions $(ARGS)

test-guest:
	tools/test-guest $(ARGS)

test-software: $(VENV)/.dev slurm
	test -d .venv-software || micromamba create -y -p $(CURDIR)/.venv-software -c conda-forge conda apptainer
	PATH="$$PATH:$(CURDIR)/.venv-software/bin" pytest -m software $(ARGS)

test-frameworks: $(VENV)/.dev .venv-frameworks/.installed slurm
	pytest -m frameworks $(ARGS)

# Without Slurm the tests say loudly what they skip, and fail if CI=true.
slurm:
	-@tools/apt-install $(SLURM)

fuse:
	-@command -v bindfs >/dev/null || tools/apt-install bindfs

$(VENV)/bin/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || tools/apt-install python3-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.example: setup.cfg | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[example]'
	touch $@

$(VENV)/.dev: setup.cfg | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[example,test,lint]'
	touch $@

.venv-snakemake-%/.installed: setup.cfg | $(VENV)/bin/pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet snakemake==$* --editable '.[example,test]'
	touch $@

.venv-frameworks/.installed:
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet torch==2.13.0 lightning~=2.6.0 accelerate~=1.16.0 jax~=0.10.0 absl-py
	touch $@

.venv-official/.installed:
	$(PYTHON) -m venv .venv-official
	.venv-official/bin/pip install --quiet snakemake snakemake-executor-plugin-slurm
	touch $@
