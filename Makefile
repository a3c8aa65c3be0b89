# scripts/with-env gets Open MPI if there is none, and installs dpm into .env/.
RUN = scripts/with-env
LAUNCH = mpiexec $(if $(filter mpich intel,$(DPM_MPI)),,--oversubscribe)
MPIEXEC = $(RUN) $(LAUNCH)

.PHONY: demo test ranks slurm sanitize libraries applications browser notebooks matrix lint bench soak fuzz chaos clean

demo:
	@$(MPIEXEC) -n 2 python examples/heat.py --picture heat.png

RANKS = 2
ON_RANKS = tests/ranks
JOBS = tests/jobs
MARKS = not slow
PYTEST = pytest -q --color=no
test: ranks
	$(RUN) $(PYTEST) -m "$(MARKS)" $(JOBS)

ranks:
	for n in $(RANKS); do \
		$(MPIEXEC) -n $$n $(PYTEST) -p dpm.pytest_plugin --mpi-timeout 120 $(ON_RANKS) || exit; \
	done

# The extension under AddressSanitizer, and the core's threads under ThreadSanitizer.
sanitize:
	$(RUN) scripts/with-asan $(LAUNCH) -n 2 $(PYTEST) -p dpm.pytest_plugin --mpi-timeout 120 tests/ranks
	$(RUN) scripts/with-asan $(PYTEST) tests/jobs/shipping/test_oracle.py tests/jobs/shipping/test_tasks.py
	$(RUN) $(PYTEST) tests/jobs/core/thread_sanitizer.py

# The tests that need a library from conda-forge, each in the environment that has it.
with = DPM_MPI=$(1) EXTRAS=test $(RUN) $(PYTEST) $(2:%=tests/libraries/test_%.py)
libraries:
	$(call with,libraries,libraries petsc_buffers petsc_ts collective_imports compared_files)
	$(call with,dolfinx,dolfinx collective_imports)
	$(call with,dedalus,dedalus)
	$(call with,lammps,lammps_nvt)
	$(call with,tensors,torch torch_training tensors state_dicts compared_files)

# Unmodified LAMMPS and GROMACS, which come from conda-forge.
applications:
	DPM_MPI=applications EXTRAS=test $(RUN) $(PYTEST) tests/applications

# The notebooks in JupyterLab, in Debian's chromium.
browser:
	EXTRAS=notebook,test,browser $(RUN) $(PYTEST) tests/browser

notebooks:
	$(RUN) python scripts/run_notebooks.py notebooks/*.ipynb

# The tests of Slurm, on that Debian suite's. It has no PMIx, so only MPICH can use srun.
SUITE = sid
ON_SLURM = tests/jobs/launch/test_slurm.py tests/jobs/launch/test_slurm_nodes.py \
	tests/jobs/launch/test_secrets.py tests/jobs/handover/test_notebook_on_slurm.py \
	tests/jobs/applications/test_on_slurm.py tests/slow
slurm:
	scripts/with-slurm $(SUITE) $(RUN) $(PYTEST) $(ON_SLURM)

ON_INTEL = tests/jobs/platform/test_intel_mpi.py tests/jobs/world/test_spawn_faults.py \
	tests/jobs/launch/test_secrets.py tests/jobs/launch/test_exit_status.py \
	tests/slow/test_slurm_sites.py
matrix:
	DPM_MPI=conda $(MAKE) test RANKS="1 2 4" MARKS= JOBS="tests/jobs tests/slow"
	DPM_MPI=debian $(MAKE) test RANKS="1 2 4" MARKS=
	DPM_MPI=mpich $(MAKE) test RANKS="1 2 4" MARKS=
	DPM_MPI=intel $(MAKE) test RANKS="1 2 4" MARKS= JOBS="$(ON_INTEL)"
	DPM_MPI=conda $(MAKE) slurm SUITE=trixie
	DPM_MPI=conda $(MAKE) slurm SUITE=sid
	DPM_MPI=mpich $(MAKE) slurm SUITE=sid
	DPM_MPI=conda PYTHON=newest $(MAKE) ranks
	DPM_MPI=conda $(MAKE) sanitize
	$(MAKE) libraries applications browser
	$(RUN) $(PYTEST) -rs tests/cpython
	$(RUN) $(PYTEST) tests/installs

lint:
	EXTRAS=lint $(RUN) scripts/lint

# ONLY="pause move" runs a part. AGAINST=COMMIT compares with that commit's build.
bench:
	@EXTRAS=bench $(RUN) python benchmarks/run.py $(if $(AGAINST),--against $(AGAINST)) $(ONLY)

SEED = 1
soak:
	$(MPIEXEC) -n 2 python tests/soak.py park 10000 $(SEED)
	$(MPIEXEC) -n 2 python tests/soak.py auto 300 $(SEED)
	$(MPIEXEC) -n 2 python tests/exchange_soak.py 20000000

FUZZ_SECONDS = 180
fuzz:
	for reader in hostfile manifest request; do \
		EXTRAS=fuzz $(RUN) python tests/fuzz.py $$reader $(FUZZ_SECONDS) || exit; \
	done
	EXTRAS=fuzz $(RUN) scripts/fuzz-core $(FUZZ_SECONDS)

# The long form is `make chaos KILLS=1000`.
KILLS = 100
chaos:
	$(RUN) python tests/chaos.py $(KILLS) $(SEED)

clean:
	rm -rf .env build dist *.egg-info heat.png
