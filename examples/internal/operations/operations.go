// Package operations is the table of belay's described operations. A row gives one a word
// in the plugin, a role and a timeout flag in belay-controller, and its rights in "check".
// Its component in the manifests has the same name.
package operations

import (
	"strings"
	"time"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/maintenance"
	"github.com/belay-k8s/belay/cancellation/operation"
	"github.com/belay-k8s/belay/cancellation/storage"
	"github.com/belay-k8s/belay/internal/leases"
)

// Operation is a row.
type Operation struct {
	// Name is also that of the operation among its subject's tokens.
	Name string
	// Kind is its subject's.
	Kind string
	// Rights are the files in manifests/rbac that it needs, beside tokens.
	Rights []string
	New    func(belay.Host, *cancellation.Manager, Options) (*operation.Controller, error)
}

// Options are what any of them can be given.
type Options struct {
	Timeout                      time.Duration
	Namespace, KubeVirtNamespace string
	DryRun                       bool
}

// All is the table.
var All = []Operation{
	{"maintenance", "Node", []string{"maintenance", "evacuation", "migration-owner"}, newMaintenance},
	{"storage-migration", "VirtualMachine", []string{"storage-migration"}, ofStorage("storage-migration")},
	{"expansion", "PersistentVolumeClaim", []string{"storage-expansion"}, ofStorage("expansion")},
	{"clone", "PersistentVolumeClaim", []string{"storage-clone"}, ofStorage("clone")},
	{"import", "VirtualMachineImage", []string{"storage-import"}, ofStorage("import")},
}

func newMaintenance(host belay.Host, tokens *cancellation.Manager, o Options) (*operation.Controller, error) {
	return maintenance.New(host, tokens, maintenance.Options{Timeout: o.Timeout, Namespace: o.Namespace, KubeVirtNamespace: o.KubeVirtNamespace, DryRun: o.DryRun})
}

func ofStorage(name string) func(belay.Host, *cancellation.Manager, Options) (*operation.Controller, error) {
	return func(host belay.Host, tokens *cancellation.Manager, o Options) (*operation.Controller, error) {
		return storage.New(host, tokens, name, storage.Options{Timeout: o.Timeout, Namespace: o.Namespace, DryRun: o.DryRun})
	}
}

// Names returns those of all.
func Names() (names []string) {
	for _, o := range All {
		names = append(names, o.Name)
	}
	return names
}

// Named returns the row of that name.
func Named(name string) (Operation, bool) {
	for _, o := range All {
		if o.Name == name {
			return o, true
		}
	}
	return Operation{}, false
}

// Of returns the row that a token's subject is an attempt at.
func Of(subject cancellation.Subject) (Operation, bool) {
	_, attempt := leases.SplitUID(subject.UID)
	o, found := Named(strings.TrimRight(attempt, "-0123456789"))
	return o, found && o.Kind == subject.Kind
}
