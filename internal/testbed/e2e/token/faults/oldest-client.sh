#!/bin/sh
# Runs the fault tests with the library's own requirements, which are the oldest
# that it supports, in place of the testbed's. Arguments go to "go test".
set -eu
cd "$(dirname "$0")/../../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp ../../go.mod ../../go.sum "$scratch"
library=github.com/belay-k8s/belay
go mod edit -module "$library/internal/testbed" -go "$(go list -m -f '{{.GoVersion}}')" \
	-require "$library@v0.0.0" -replace "$library=../.." "$scratch/go.mod"
go list -mod=mod -modfile "$scratch/go.mod" -m k8s.io/client-go
go test -mod=mod -modfile "$scratch/go.mod" "$@" ./e2e/token/faults
