// Package rig holds what the tests of the fencing drivers share.
package rig

import (
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/fencingtest"
)

// Machine runs nothing, and counts its stops. The zero value is on.
type Machine struct {
	mu    sync.Mutex
	off   bool
	stops int
}

// Powered reports whether the machine is on.
func (m *Machine) Powered() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.off
}

// PowerOff cuts the power.
func (m *Machine) PowerOff() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.off {
		m.off = true
		m.stops++
	}
}

// PowerOn restores the power.
func (m *Machine) PowerOn() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.off = false
}

// Stops returns how many times the machine has lost its power.
func (m *Machine) Stops() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.stops
}

// Node returns a Node that is in no cluster.
func Node(name, systemUUID string) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	node.Status.NodeInfo.SystemUUID = systemUUID
	return node
}

// For returns the part of a rig that plays such a Node.
func For(node *corev1.Node) fencingtest.Rig {
	boots := 0
	return fencingtest.Rig{
		Target: func() fencing.Target { return fencing.Target{Node: node.DeepCopy()} },
		Revive: func() {
			boots++
			node.Status.NodeInfo.BootID = strconv.Itoa(boots)
		},
	}
}
