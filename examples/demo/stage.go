package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
)

// stage is a site, and the telling of what happens there.
type stage struct {
	*rig.Site
	take *take
	// stop ends the running timeline, if there is one.
	stop func()
}

// say prints a line without the prefix that keeps a cell's names unique.
func (s *stage) say(format string, args ...any) {
	fmt.Fprintln(s.take.out, strings.ReplaceAll(fmt.Sprintf(format, args...), s.Unique(""), ""))
}

// startRoles runs one process for each role.
func (s *stage) startRoles(roles ...string) {
	var started []string
	for _, role := range roles {
		controller := rig.Command{Program: s.take.controller, Roles: []string{role}}.Start(s.Cell)
		started = append(started, fmt.Sprintf("%s (pid %d)", role, controller.PID()))
	}
	s.say("belay runs as %d processes, each under its own RBAC role: %s.", len(roles), strings.Join(started, ", "))
}

// settling is how long an entry waits before it is told, so that watches of
// different kinds can be put in order, and its writer is known.
const settling = 300 * time.Millisecond

// narrate prints a timeline from now on, and returns its time zero.
func (s *stage) narrate() time.Time {
	zero := time.Now()
	told := map[uint64]bool{}
	tell := func(before time.Time) {
		for _, entry := range s.Journal.Entries() {
			if entry.Time.After(before) {
				return
			}
			if entry.Time.Before(zero) || told[entry.Revision] {
				continue
			}
			told[entry.Revision] = true
			if sentence := describe(entry); sentence != "" {
				s.say("  %6.2f s  %-17s %s", entry.Time.Sub(zero).Seconds(), actor(entry), sentence)
			}
		}
	}
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for ticks := time.Tick(100 * time.Millisecond); ; {
			select {
			case <-ticks:
				tell(time.Now().Add(-settling))
			case <-quit:
				time.Sleep(settling)
				tell(time.Now())
				return
			}
		}
	}()
	s.stop = func() { close(quit); <-done }
	return zero
}

func (s *stage) stopNarrating() {
	if s.stop != nil {
		s.stop()
		s.stop = nil
		s.say("")
	}
}

// actor names who made a change. The journal cannot tell kubectl from Kubernetes,
// but only the user asks for an abort.
func actor(e testbed.Entry) string {
	if writer := e.Writer(); writer != "vm-user" && (e.Old == nil || hasAbort(e.Old) || !hasAbort(e.Object)) {
		return writer
	}
	return "you"
}
