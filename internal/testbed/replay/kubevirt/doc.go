// Package kubevirt holds the tests that replay what was recorded of the real
// virt-controller against its stand-in, without belay. Where BELAY_UPSTREAM names
// the recordings, each expectation is checked against them too.
package kubevirt
