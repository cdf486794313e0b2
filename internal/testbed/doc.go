// Package testbed runs a real Kubernetes control plane on loopback, with
// stand-ins for what cannot run beside it.
package testbed
