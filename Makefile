PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BLACK_BOX := wire clients client cli verify/test_command.py audit/test_live.py

# The tests start hundreds of processes, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Runs each test once: compiled, unless it is marked `interpreted`. Those run while the compiler
# works. ARGS may leave one of the two runs with nothing to do, for which pytest exits with 5.
PYTEST_ON_BOTH = $(BIN)/python -m tools.compile $(COMPILE) & \
	FLOODMARK_INTERPRETED=1 $(BIN)/pytest --build=interpreted $(1); interpreted=$$?; \
	wait $$! || exit 1; \
	$(BIN)/pytest --build=compiled $(1); \
	case $$interpreted$$? in 00 | 05 | 50) ;; *) exit 1 ;; esac

# Only `make compile` compiles, since it shows what went wrong.
INSTALL := FLOODMARK_INTERPRETED=1 $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: run compile unit test lint kafka test-kafka conformance gauntlet audit-proofs simulate fuzz pressure soak queue-soak loss-table payments example bench bench-throttle bench-compaction bench-worker bench-outbox bench-inbox messages reference release-data install-matrix clean

run: compile  ## Start a broker. Pass flags with ARGS="...".
	$(BIN)/floodmark serve $(ARGS)

compile: $(READY)  ## Compile the data path in place, if it has changed: COMPILE="-O0" or COMPILE="-g".
	$(BIN)/python -m tools.compile $(COMPILE)

unit: $(READY)  ## Test the pure cores, with no server, in under a minute.
	$(call PYTEST_ON_BOTH,-n 2 --dist worksteal tests/unit $(ARGS))

test: $(READY)  ## Run the tests.
	$(call PYTEST_ON_BOTH,-n 3 --dist worksteal $(ARGS))

lint: $(READY)  ## Check style, types and layers.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tools.narrowing
	$(BIN)/lint-imports

kafka: .kafka/.ready  ## Fetch Apache Kafka's jars. Needs Java 17 and Maven.

test-kafka: compile kafka  ## Run the black-box tests against Apache Kafka instead.
	$(BIN)/pytest --broker=kafka $(addprefix tests/integration/,$(BLACK_BOX)) $(ARGS)

conformance: compile kafka  ## Compare Floodmark's answers with Apache Kafka's, and try other clients.
	$(BIN)/pytest tests/conformance $(ARGS)
	$(MAKE) test-kafka ARGS=

gauntlet: compile kafka  ## Run real producers through seeded faults: ARGS="--client java --seeds 500 --broker kafka".
	$(BIN)/python -m tests.gauntlet $(ARGS)

audit-proofs: compile kafka  ## Make the harm of each audit rule happen, also where it takes a cluster or Apache Kafka.
	$(BIN)/pytest tests/integration/audit/test_*proofs.py tests/integration/audit/cluster_proofs.py tests/integration/audit/kafka_proofs.py $(ARGS)

simulate: compile  ## Run a cluster under faults on virtual time: ARGS="--seeds 10000".
	$(BIN)/python -m tests.simulation $(ARGS)

fuzz: compile .venv/.fuzz-ready  ## Fuzz the parsers and recovery, on both builds and under AddressSanitizer.
	$(BIN)/python -m tests.fuzz requests $(ARGS)
	$(BIN)/python -m tests.fuzz data_codecs $(ARGS)
	$(BIN)/python -m tests.fuzz batches $(ARGS)
	$(BIN)/python -m tests.fuzz recovery $(ARGS)

pressure: compile  ## Set a crowd of heavy clients on a broker under a memory cap.
	$(BIN)/python -m tests.soak.pressure $(ARGS)

soak: compile  ## Run `verify` for 20 minutes under partitions and power cuts. Needs root and etcd.
	$(BIN)/python -m tests.soak.cluster $(ARGS)

queue-soak: compile  ## Send 100,000 jobs to 16 consumers of one partition, under kills, pauses and power cuts.
	$(BIN)/python -m tests.soak.queue $(ARGS)

loss-table: compile kafka  ## Count what Floodmark and Apache Kafka lose to the same faults. Needs root.
	$(BIN)/python -m tests.soak.loss_table

payments: compile  ## Apply 100,000 payments under kills, outages and restores. Needs etcd, PostgreSQL and PgBouncer.
	$(BIN)/python -m tests.soak.payments $(ARGS)

example: compile  ## Run the order and payment pipeline in examples/orders.
	$(BIN)/python examples/orders $(ARGS)

bench: compile kafka  ## Measure Floodmark beside Apache Kafka.
	$(BIN)/python -m benchmarks $(ARGS)

bench-throttle: compile  ## Measure how closely a throttled move keeps to its limit. Needs etcd.
	$(BIN)/python -m benchmarks.throttled_move

bench-outbox: compile  ## Measure the outbox's relay on each database.
	$(BIN)/python -m benchmarks.outbox

bench-inbox: compile  ## Measure payments through SqlInbox into PostgreSQL.
	$(BIN)/python -m benchmarks.inbox $(ARGS)

bench-compaction: compile  ## Measure how compaction scales, and the offsets topic under it.
	$(BIN)/python -m benchmarks.compaction

bench-worker: compile  ## Measure the Worker beside a plain poll loop, and its memory.
	$(BIN)/python -m benchmarks --load worker-io --load worker-empty $(ARGS)
	$(BIN)/python -m benchmarks.worker_memory

messages: $(READY) kafka  ## Generate the protocol's message classes.
	$(BIN)/python -m tools.generate_messages

reference: $(READY)  ## Generate the reference pages of the manual.
	$(BIN)/python -m tools.reference

release-data: compile  ## Keep this version's data and public surface, for later ones to meet. Needs every server of the tests.
	$(BIN)/python -m tests.compatibility.writing

install-matrix: $(READY)  ## Install in every way, with a compiler and without, and use each: PYTHONS="python3.11 python3.15".
	INSTALL_PYTHONS="$(or $(PYTHONS),$(PYTHON))" $(BIN)/pytest tests/integration/test_install.py --verbose $(ARGS)

clean:
	rm -rf .venv .kafka .conformance .fuzz build dist src/floodmark/compiled/lib*

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@

.venv/.fuzz-ready: $(READY)
	$(INSTALL) --editable '.[fuzz]'
	touch $@

.kafka/.ready: tools/kafka/pom.xml
	rm -rf .kafka/libs
	mvn --quiet --batch-mode --file $< dependency:copy-dependencies -DoutputDirectory="$(CURDIR)/.kafka/libs"
	touch $@
