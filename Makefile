# scripts/with-env gets Open MPI if there is none, and installs dpm into .env/.
RUN = scripts/with-env
MPIEXEC = $(RUN) mpiexec --oversubscribe

.PHONY: demo test lint bench soak chaos clean

demo:
	@$(MPIEXEC) -n 2 python examples/heat.py --picture heat.png

test:
	$(MPIEXEC) -n 1 pytest -q --color=no tests/ranks
	$(MPIEXEC) -n 2 pytest -q --color=no tests/ranks
	$(MPIEXEC) -n 4 pytest -q --color=no tests/ranks
	$(RUN) pytest -q --color=no tests/jobs

lint:
	EXTRAS=lint $(RUN) scripts/lint

# ONLY="pause move" runs a part.
bench:
	@EXTRAS=bench $(RUN) python benchmarks/run.py $(ONLY)

SEED = 1
soak:
	$(MPIEXEC) -n 2 python tests/soak.py 300 $(SEED)

# Kills a random process in each of RUNS runs.
RUNS = 100
chaos:
	$(RUN) python tests/chaos.py $(RUNS) $(SEED)

clean:
	rm -rf .env build dist *.egg-info heat.png
