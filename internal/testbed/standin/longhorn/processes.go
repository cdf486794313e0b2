package longhorn

import (
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
)

// process is an engine or a replica that really runs, whatever its object says.
type process struct {
	object types.UID
	node   string
	// It dies with this boot of its machine, and with this instance manager.
	boot string
	host types.UID

	// An engine has replicas, by name, and a frontend unless in maintenance.
	replicas map[string]*process
	frontend bool
	// A replica has a data directory.
	directory string

	// The rest is for Options.DataPlane, and guarded by the processes' mutex. An engine
	// has a serial number, and has dropped some replicas, of which it refused some at its start.
	// A replica is opened once.
	name, uuid       string
	serial           int
	dropped, refused map[string]bool
	// isolated marks an engine that lost its last remote replica while it was cut off.
	isolated bool
	opened   bool
}

// processes are the ground truth. Only the instance controller starts and stops
// them, one pass per volume at a time.
type processes struct {
	mu       sync.Mutex
	byVolume map[string][]*process
	data     dataPlane
}

func (l *Longhorn) findProcess(volume string, object types.UID, node string) *process {
	l.processes.mu.Lock()
	defer l.processes.mu.Unlock()
	for _, p := range l.processes.byVolume[volume] {
		if p.object == object && p.node == node {
			return p
		}
	}
	return nil
}

func (l *Longhorn) alive(volume string, p *process) bool {
	return p != nil && l.findProcess(volume, p.object, p.node) == p
}

func (l *Longhorn) launch(volume string, p *process) {
	p.boot, p.host = l.w.Machine(p.node).BootID(), l.instanceManager(p.node)
	l.changeProcesses(volume, func(all []*process) []*process { return append(all, p) })
}

func (l *Longhorn) kill(volume string, match func(*process) bool) {
	l.changeProcesses(volume, func(all []*process) []*process { return slices.DeleteFunc(all, match) })
}

// changeProcesses also ends each engine that is left without a replica, and
// tells the Truth.
func (l *Longhorn) changeProcesses(volume string, change func([]*process) []*process) {
	l.processes.mu.Lock()
	defer l.processes.mu.Unlock()
	before := l.processes.byVolume[volume]
	left := withoutStarved(l.closeSuccessors(before, withoutStarved(change(slices.Clone(before)))))
	var served []string
	for _, p := range left {
		if p.isolated = p.isolated || l.opts.DataPlane && !l.w.Connected(p.node) && !p.reaches(left); p.frontend && !p.isolated {
			served = append(served, p.node)
		}
	}
	if l.processes.byVolume[volume] = left; !slices.Equal(before, left) {
		l.wakeInstanceManagers()
	}
	slices.Sort(served)
	l.w.Truth.SetServed(volume, slices.Compact(served)...)
}

func withoutStarved(all []*process) []*process {
	return slices.DeleteFunc(slices.Clone(all), func(p *process) bool {
		starved := p.replicas != nil
		for _, replica := range p.replicas {
			starved = starved && !slices.Contains(all, replica)
		}
		return starved
	})
}

// doomed reports whether the process has lost its machine or its pod. A node
// that is cut off does not hear that its pod was deleted.
func (l *Longhorn) doomed(p *process) bool {
	machine := l.w.Machine(p.node)
	return !machine.Powered() || machine.BootID() != p.boot || l.w.Connected(p.node) && l.instanceManager(p.node) != p.host
}
