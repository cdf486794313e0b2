// Package bmc plays a machine's management controller: a Redfish service over
// TLS on loopback, with the faults that real ones have.
package bmc

import (
	"encoding/pem"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
)

// The one account of every BMC.
const (
	Username = "fencer"
	Password = "c0rrect horse=battery"
)

// SystemPath is the machine's ComputerSystem.
const SystemPath = systemsPath + "/1"

// Machine is what a BMC switches, such as a node of the testbed.
type Machine interface {
	Powered() bool
	PowerOff()
	PowerOn()
}

// Bare is a Machine that runs nothing. The zero value is on.
type Bare struct{ off atomic.Bool }

// Powered reports whether the machine is on.
func (m *Bare) Powered() bool { return !m.off.Load() }

// PowerOff cuts the power.
func (m *Bare) PowerOff() { m.off.Store(true) }

// PowerOn restores the power.
func (m *Bare) PowerOn() { m.off.Store(false) }

// Options are the ways in which BMCs differ.
type Options struct {
	// UUID is the machine's SMBIOS UUID. Some BMCs report none.
	UUID string
	// Lag makes a reset an asynchronous task, during which this many readings
	// show PoweringOff or PoweringOn.
	Lag int
	// NoSessions leaves only Basic authentication.
	NoSessions bool
	// NoBasic leaves only sessions.
	NoBasic bool
	// RequireIfMatch refuses a reset that lacks the system's ETag.
	RequireIfMatch bool
	// Neighbours are the UUIDs of further systems, always off, that the service
	// lists first, as a blade chassis may.
	Neighbours []string
}

// Fault is a way to fail.
type Fault int

const (
	// None is a healthy BMC.
	None Fault = iota
	// Unreachable drops every connection.
	Unreachable
	// Hanging takes requests and never answers.
	Hanging
	// StuckPoweringOff accepts a ForceOff, and shows PoweringOff for good while
	// the machine runs on.
	StuckPoweringOff
	// Busy answers 503, quoting the request's credentials as careless firmware does.
	Busy
)

// maxSessions is as low as on real BMCs, so that a leak soon locks a client out.
const maxSessions = 8

// BMC is a running Redfish service.
type BMC struct {
	machine Machine
	opts    Options
	server  *httptest.Server
	closed  chan struct{}
	stop    sync.Once

	mu       sync.Mutex
	fault    Fault
	sessions map[string]string // token by ID
	logins   int
	failures int
	resets   []string
	pending  *transition
}

// transition is a reset that has been accepted and has yet to take effect.
type transition struct {
	on           bool
	readingsLeft int
}

// Start serves the machine on a loopback port until Close.
func Start(machine Machine, opts Options) *BMC {
	b := &BMC{machine: machine, opts: opts, closed: make(chan struct{}), sessions: map[string]string{}}
	b.server = httptest.NewUnstartedServer(b.withFaults(b.routes()))
	b.server.Config.ErrorLog = log.New(io.Discard, "", 0) // clients that distrust the certificate are expected
	b.server.StartTLS()
	return b
}

// Close stops the service.
func (b *BMC) Close() {
	b.stop.Do(func() { close(b.closed) })
	b.server.Close()
}

// URL is the service's address, without a path.
func (b *BMC) URL() string { return b.server.URL }

// CA returns the PEM certificate that a client must trust.
func (b *BMC) CA() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: b.server.Certificate().Raw})
}

// SecretData is the content of a Secret that gives access to this BMC.
func (b *BMC) SecretData() map[string][]byte {
	return map[string][]byte{"username": []byte(Username), "password": []byte(Password), "ca.crt": b.CA()}
}

// SetFault makes the BMC fail in that way from now on.
func (b *BMC) SetFault(fault Fault) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fault = fault
}

// Resets returns the ResetType of each accepted reset, in order.
func (b *BMC) Resets() []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clone(b.resets)
}

// Sessions returns how many sessions are open, and how many ever were.
func (b *BMC) Sessions() (open, total int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.sessions), b.logins
}

// FailedLogins returns how many requests came with credentials that it refused.
func (b *BMC) FailedLogins() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.failures
}

func (b *BMC) withFaults(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b.mu.Lock()
		fault := b.fault
		b.mu.Unlock()
		switch {
		case fault == Hanging:
			select {
			case <-r.Context().Done():
			case <-b.closed:
			}
			panic(http.ErrAbortHandler)
		case fault == Unreachable:
			panic(http.ErrAbortHandler)
		case fault == Busy && r.URL.Path != rootPath+"/":
			body, _ := io.ReadAll(r.Body)
			refuse(w, http.StatusServiceUnavailable, "ServiceTemporarilyUnavailable",
				"cannot serve "+string(body)+r.Header.Get("Authorization")+r.Header.Get("X-Auth-Token"))
		default:
			b.mu.Lock()
			defer b.mu.Unlock()
			next.ServeHTTP(w, r)
		}
	})
}
