SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DEFAULT_GOAL := test

BIN := $(CURDIR)/.bin
export PATH := $(BIN):$(PATH)

# For example: make test PACKAGES=./internal/store/... TESTFLAGS='-run Feed'
PACKAGES ?= ./...
TESTFLAGS ?=

# The folder of every module that holds code of ours.
MODULES := . $(patsubst %/go.mod,%,$(wildcard bench/go.mod))
NPM_PACKAGES := examples/node/node_modules integration/testdata/stripe-node/node_modules
GENERATORS := .bin/buf .bin/protoc-gen-go .bin/protoc-gen-go-grpc

.PHONY: test programs clients lint generate check-generated tools

# Runs every test beside a private PostgreSQL, and fails if one is skipped.
test: programs clients
	RETRYLEDGER_TEST_STRICT=1 go run ./internal/pgtest/withpg -- \
		go test -race -count=1 -json $(TESTFLAGS) $(PACKAGES) | go run ./internal/pgtest/noskip

# Installs the programs that tests run, if any is missing.
programs:
	tools/install-programs

# Installs the npm packages that tests run, and compiles stripe-go outside any test's time.
clients: $(NPM_PACKAGES)
	go -C integration/testdata/stripe-go build -buildvcs=false -o /dev/null .

%/node_modules: %/package-lock.json | programs
	cd $* && npm ci
	@touch $@

lint: .bin/golangci-lint .bin/buf
	for module in $(MODULES); do \
		(cd $$module && go vet ./... && "$(BIN)/golangci-lint" run --allow-parallel-runners ./...) || exit; \
	done
	.bin/buf lint
	.bin/buf format --diff --exit-code

generate: $(GENERATORS)
	.bin/buf format --write
	.bin/buf generate

check-generated: $(GENERATORS)
	@fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; \
	.bin/buf generate --output "$$fresh" || exit; \
	for dir in gen examples/checkout/shop; do \
		diff -ru $$dir "$$fresh/$$dir" || { echo "$$dir does not match its protos: run make generate" >&2; exit 1; }; \
	done

# Builds the tools at the versions that the modules under tools/ pin.
tools: $(GENERATORS) .bin/golangci-lint

.bin/protoc-gen-go .bin/protoc-gen-go-grpc: tools/go.mod
.bin/buf: tools/buf/go.mod
.bin/golangci-lint: tools/lint/go.mod
$(GENERATORS) .bin/golangci-lint:
	cd $(<D) && GOBIN="$(BIN)" go install tool
	@touch $@
