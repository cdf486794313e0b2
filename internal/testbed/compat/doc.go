// Package compat holds the tests that use belay as a stranger would: from modules
// outside the checkout, under other projects' versions of its dependencies. Each
// compiles client-go afresh, so they run only under `make compat`.
package compat
