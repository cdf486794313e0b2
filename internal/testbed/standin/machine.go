package standin

import (
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/util/uuid"
)

// Machine is the hardware under a Node.
type Machine struct {
	truth      *Truth
	name       string
	systemUUID string
	acting     sync.RWMutex

	// Guarded by the truth's mutex.
	off, cutOff bool
	bootID      string
}

// Machine returns the machine of one of the world's nodes.
func (w *World) Machine(node string) *Machine {
	machine, ok := w.Truth.machines[node]
	if !ok {
		panic(fmt.Sprintf("standin: %q is none of the nodes %v", node, w.Nodes))
	}
	return machine
}

// Connected reports whether a node's agents can act: it is one of the world's,
// it is on, and it reaches the API server.
func (w *World) Connected(node string) bool {
	machine, ok := w.Truth.machines[node]
	return ok && read(w.Truth, func() bool { return !machine.off && !machine.cutOff })
}

// Powered reports whether the machine is on.
func (m *Machine) Powered() bool { return read(m.truth, func() bool { return !m.off }) }

// BootID changes each time that the machine is powered on.
func (m *Machine) BootID() string { return read(m.truth, func() string { return m.bootID }) }

// SystemUUID is what both the Node and the machine's BMC report.
func (m *Machine) SystemUUID() string { return m.systemUUID }

// PowerOff stops the machine's containers and guests. The API is told nothing.
func (m *Machine) PowerOff() {
	defer m.drain()
	m.truth.change(func() {
		m.off = true
		for uid, container := range m.truth.containers {
			if container.Pod.Spec.NodeName == m.name {
				m.truth.exit(uid, ExitPowerLoss)
			}
		}
		for id, guest := range m.truth.guests {
			if guest.Node == m.name {
				delete(m.truth.guests, id)
			}
		}
	})
}

// PowerOn boots a machine that is off, connected and with a new boot ID.
func (m *Machine) PowerOn() {
	m.truth.change(func() {
		if m.off {
			m.off, m.cutOff, m.bootID = false, false, string(uuid.NewUUID())
		}
	})
}

// CutOff parts the machine from the API server. Its guests keep running, and
// keep writing to their disks.
func (m *Machine) CutOff() {
	m.truth.change(func() { m.cutOff = true })
	m.drain()
}

// Reconnect undoes CutOff.
func (m *Machine) Reconnect() { m.truth.change(func() { m.cutOff = false }) }

// ErrDisconnected is what Act returns for a node that is off or cut off.
var ErrDisconnected = errors.New("the node does not reach the API server")

// Act makes a write on behalf of a node's agent. PowerOff and CutOff wait for
// it, so that no sign of life arrives after they have returned.
func (w *World) Act(node string, write func() error) error {
	machine := w.Machine(node)
	machine.acting.RLock()
	defer machine.acting.RUnlock()
	if !w.Connected(node) {
		return ErrDisconnected
	}
	return write()
}

func (m *Machine) drain() {
	m.acting.Lock()
	defer m.acting.Unlock()
}
