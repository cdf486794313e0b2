# Needs Go, make and a C compiler; sets up the rest itself. See docs/testing.md.

MODULES := . internal/testbed internal/apicheck examples
RUN ?= .
SKIP ?= TestCrashPoints
MIGRATIONS ?= 1000
SEED ?= 1
KUBEVIRT_SUITES := ./e2e/migration ./e2e/evacuation ./e2e/storage

# Each end-to-end package runs a control plane, which keeps a core busy.
PACKAGES_AT_ONCE ?= 2
# Collecting garbage is dear under the race detector. So is vetting every
# dependency again, after `make lint`. Go's cache of results cannot tell one
# control plane from another, hence -count.
TEST := GOGC=400 go test -race -vet=off -count 1 -p $(PACKAGES_AT_ONCE)

LINT_VERSION := 2.12.2
LINT_DIR := $(CURDIR)/bin/golangci-lint-$(LINT_VERSION)
LINT := $(shell golangci-lint version 2>/dev/null | grep -q 'version v*2\.' && command -v golangci-lint || echo $(LINT_DIR)/bin/golangci-lint)

# A shared cache keeps the paths of other clones, and ignores nolint once they are gone.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/golangci-lint-cache

# each runs a command in every module, and fails at the end if any run failed.
each = status=0; for module in $(MODULES); do (cd $$module && $(1)) || status=1; done; exit $$status

.PHONY: build demo test test-long soak lint vet bench control-plane clean

build:
	go build -C examples -o ../bin/ ./cmd/...

demo: build
	go build -C examples -o ../bin/belay-demo ./demo
	go build -C examples -o ../bin/belay-export ./export
	bin/belay-demo --controller bin/belay-controller

# Installed first, so that a build from source counts against no test's timeout.
control-plane:
	@go run -C internal/testbed ./cmd/install

test: control-plane
	@for peer in fence_dummy fence_redfish fence_ipmilan fence_apc_snmp ipmi_sim ipmitool snmpget snmpd; do PATH=$$PATH:/usr/sbin; command -v $$peer >/dev/null || \
		echo "Skipping the tests that need $$peer: install fence-agents, openipmi, ipmitool, snmp and snmpd."; done
	@for tool in helm promtool; do command -v $$tool >/dev/null || echo "Skipping the tests that need $$tool: install it."; done
	$(call each,$(TEST) -timeout 20m ./...)

test-long: long-tests long-kubevirt long-etcd-3.6 long-oldest-client long-oldest

.PHONY: long-tests long-kubevirt long-etcd-3.6 long-oldest-client long-oldest

long-tests: control-plane
	$(call each,BELAY_LONG=1 $(TEST) -timeout 90m ./...)

# The suites that meet KubeVirt's migrations, with its later releases played.
long-kubevirt: control-plane
	cd internal/testbed && for release in 1.8 1.9; do \
		BELAY_LONG=1 BELAY_KUBEVIRT=$$release $(TEST) -timeout 90m $(KUBEVIRT_SUITES) || exit; done

# Only with etcd 3.6 does the API server stream lists.
long-etcd-3.6:
	BELAY_TESTBED_BIN= BELAY_TESTBED_SOURCE=build $(MAKE) test MODULES=internal/testbed

# The fault tests with the library's own client-go, which is the oldest.
long-oldest-client: control-plane
	internal/testbed/e2e/token/faults/oldest-client.sh -race -count 1

# Kubernetes 1.29 comes from conda-forge, so this needs micromamba.
long-oldest:
	BELAY_TESTBED_BIN= BELAY_TESTBED_SOURCE=conda BELAY_TESTBED_K8S=1.29.4 BELAY_LONGHORN=v1.5.5 \
		$(MAKE) test MODULES="internal/testbed examples"

.PHONY: test-virt-controller

# Each test starts the binary from its own package's folder, hence abspath.
test-virt-controller: control-plane
ifeq ($(BELAY_VIRT_CONTROLLER),)
	@echo "Skipping the runs against a real virt-controller: set BELAY_VIRT_CONTROLLER to its binary, and BELAY_KUBEVIRT to its release."
else
	BELAY_LONG=1 BELAY_VIRT_CONTROLLER='$(abspath $(BELAY_VIRT_CONTROLLER))' \
		go test -C internal/testbed -vet=off -count 1 -p 1 -timeout 90m -v -run '$(RUN)' -skip '$(SKIP)' $(KUBEVIRT_SUITES)
endif

.PHONY: mutants

mutants: control-plane
	BELAY_MUTANTS=1 go test -C internal/testbed -count 1 -timeout 60m -parallel 2 -v ./mutants

soak: control-plane
	BELAY_SOAK=$(MIGRATIONS) BELAY_SEED=$(SEED) go test -C internal/testbed -count 1 -v -timeout 3h ./e2e/soak

.PHONY: compat api-check api-baseline

# What users do with the library: vendor it, pin its dependencies, rely on its API.
compat: control-plane api-check
	BELAY_COMPAT=1 go test -C internal/testbed -count 1 -timeout 45m -v ./compat

api-check:
	go run -C internal/apicheck .

api-baseline:
	go run -C internal/apicheck . -write

bench: control-plane
	$(call each,go test -p 1 -timeout 90m -run '^$$' -bench '$(RUN)' ./...)

vet:
	$(call each,go vet ./...)

lint: vet $(LINT)
	$(call each,$(LINT) run ./...)

$(LINT_DIR)/bin/golangci-lint:
	{ command -v micromamba >/dev/null && \
		micromamba create --yes --quiet --prefix $(LINT_DIR) --channel conda-forge golangci-lint=$(LINT_VERSION); } || \
		GOBIN=$(LINT_DIR)/bin go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION)

clean:
	rm -rf bin
