SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DEFAULT_GOAL := test

BIN := $(CURDIR)/.bin
export PATH := $(BIN):$(PATH)
# A shared cache would replay findings with the paths of another checkout, where no exclusion applies.
export GOLANGCI_LINT_CACHE := $(BIN)/lint-cache

# For example: make test PACKAGES=./internal/server/store/... TESTFLAGS='-run Feed'
PACKAGES ?= ./...
TESTFLAGS ?=
BENCHFLAGS ?=
HISTORIES ?= 600
CORES ?= $(shell getconf _NPROCESSORS_ONLN)

# For example: make dist VERSION=v1.2.3 PLATFORMS=linux/arm64
VERSION ?= $(shell git describe --tags --always --dirty)
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64

# The folder of every module that holds code of ours.
MODULES := . tools/image integration/deploy $(patsubst %/go.mod,%,$(wildcard bench/go.mod examples/*/go.mod))
NPM_PACKAGES := examples/node/node_modules integration/testdata/stripe-node/node_modules integration/testdata/nestjs/node_modules
GENERATORS := .bin/buf .bin/protoc-gen-go .bin/protoc-gen-go-grpc .bin/protoc-gen-connect-go .bin/protoc-gen-grpc-gateway

.PHONY: test test-deploy prepared compiled programs lint generate check-generated tools
.PHONY: check-compat baseline dist image check-dist sim soak soak-sim soak-faults soak-memory bench

# Runs every test beside a private PostgreSQL and MariaDB, and fails if one is skipped.
test: prepared
	RETRYLEDGER_TEST_STRICT=1 go run ./internal/testkit/pgtest/withpg -mariadb -- \
		tools/test '$(PACKAGES)' $(TESTFLAGS) | go run ./internal/testkit/pgtest/noskip
ifeq ($(PACKAGES),./...)
	$(MAKE) test-deploy
endif

# Tests the image and the chart, in their own modules.
test-deploy: programs .bin/helm
	for module in tools/image integration/deploy; do \
		RETRYLEDGER_TEST_STRICT=1 GOGC=400 go -C $$module test -vet=off -count=1 $(TESTFLAGS) ./... || exit; \
	done

prepared: compiled programs $(NPM_PACKAGES)

# Installs the programs that tests run, if any is missing.
programs:
	tools/install-programs

# Compiles outside any test's time, with a lazier collector than the tests should have.
compiled:
	GOGC=400 go build ./...
	GOGC=400 go -C examples/gorm build -buildvcs=false -o /dev/null .
	GOGC=400 go -C examples/stripe build -buildvcs=false -o /dev/null .
	GOGC=400 go -C integration/testdata/stripe-go build -buildvcs=false ./...
	GOGC=400 go -C integration/testdata/middleware-v1 build -buildvcs=false -o /dev/null .

%/node_modules: %/package-lock.json | programs
	cd $* && npm ci
	@touch $@

# The linters that need types would analyse all of stripe-go, so its example gets only the others.
lint: .bin/golangci-lint .bin/buf
	for module in $(MODULES); do \
		[[ $$module == examples/stripe ]] && fast=true || fast=false; \
		(cd $$module && GOGC=400 go vet ./... && GOGC=200 "$(BIN)/golangci-lint" run --allow-parallel-runners --fast-only=$$fast ./...) || exit; \
	done
	.bin/buf lint
	.bin/buf format --diff --exit-code

generate: $(GENERATORS)
	.bin/buf format --write
	.bin/buf generate

check-generated: $(GENERATORS)
	@fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	.bin/buf generate --output "$$fresh" || exit; \
	for dir in gen examples/checkout/shop internal/testkit/gateway/shop; do \
		diff -ru $$dir "$$fresh/$$dir" || { echo "$$dir does not match its protos: run make generate" >&2; exit 1; }; \
	done

# Fails if the protos or the exported Go API break what compat/api records of any release.
check-compat: .bin/buf .bin/apidiff
	tools/api check

# Records today's protos and Go API beside those of earlier releases. For example: make baseline RELEASE=v3
baseline: .bin/buf .bin/apidiff
	tools/api record '$(RELEASE)'

# Builds an archive for each platform in dist/, an image of those for Linux, and checksums.
dist:
	tools/dist '$(VERSION)' $(PLATFORMS)

image:
	tools/dist '$(VERSION)' $(filter linux/%,$(PLATFORMS))

# Runs the demo from an archive and from a clone, and the chart's commands from the image.
check-dist: dist programs .bin/helm
	tools/check-dist '$(VERSION)'

# Plays seeded histories against the real client and server.
# One history runs at a time in a process, so each core gets a process and a share of the seeds.
sim:
	share=$$(( $(HISTORIES) / $(CORES) )); seq 1 $$share $(HISTORIES) | GOGC=400 xargs -P $(CORES) -I FIRST \
		go test ./internal/testkit/sim -count=1 -timeout 0 -cpu 1 -run EveryHistory -sim.first=FIRST -sim.histories=$$share

# The runs that are too long for CI.
soak: soak-sim soak-faults soak-memory

soak-sim:
	$(MAKE) sim HISTORIES=50000
	go test ./internal/testkit/model -timeout 0 -model.histories=1000000
	go run ./internal/testkit/mutate

# The long fault run, on real processes.
soak-faults: programs
	go run ./internal/testkit/pgtest/withpg -- go test ./integration/faultrun -v -count=1 -timeout=30m -operations=100000 -faults=200
	go run ./internal/testkit/pgtest/withpg -- go test ./integration -v -count=1 -timeout=30m -run KilledReceiverLeaves/pgx -kills=200

soak-memory:
	go test ./server ./sdk -count=1 -timeout=30m -run 'Memory(StaysPerOperation)?$$' -finished=100000
	go run ./internal/testkit/pgtest/withpg -- go test ./integration -v -count=1 -timeout=30m -run 'Floods|ProxyMemory' -full-floods

# Needs the machine to itself.
bench:
	tools/install-programs redis-server
	cd bench && go run . $(BENCHFLAGS)

# Builds the tools at the versions that the modules under tools/ pin.
tools: $(GENERATORS) .bin/golangci-lint .bin/apidiff .bin/helm

.bin/protoc-gen-go .bin/protoc-gen-go-grpc .bin/protoc-gen-connect-go .bin/protoc-gen-grpc-gateway: tools/go.mod
.bin/buf: tools/buf/go.mod
.bin/helm: tools/helm/go.mod
# They run for a second, so optimizing them would only cost time.
.bin/buf .bin/helm: TOOLFLAGS := -gcflags='all=-N -l -dwarf=false'
.bin/golangci-lint: tools/lint/go.mod
.bin/apidiff: tools/apidiff/go.mod
$(GENERATORS) .bin/golangci-lint .bin/apidiff .bin/helm:
	cd $(<D) && GOGC=400 GOBIN="$(BIN)" go install $(TOOLFLAGS) -ldflags='-s -w' tool
	@touch $@
