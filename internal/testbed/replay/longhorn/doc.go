// Package longhorn holds the tests that replay what was recorded of the real
// Longhorn controllers against their stand-in, without belay. Where
// BELAY_UPSTREAM names the recordings, each expectation is checked against them
// too.
package longhorn
