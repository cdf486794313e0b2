package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/testbed"
)

const (
	// scale shortens the stand-ins' recorded delays.
	scale = 0.25
	// sceneLimit ends a scene that hangs.
	sceneLimit = 4 * time.Minute
)

// take is one playing of a scene. It is to a cell what a test is.
type take struct {
	ctx        context.Context
	out        io.Writer
	bed        *testbed.Bed
	controller string

	cleanups []func()
	failures []error
	logs     []string
}

func (t *take) Helper()          {}
func (t *take) Failed() bool     { return len(t.failures) > 0 }
func (t *take) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

func (t *take) Logf(format string, args ...any) {
	t.logs = append(t.logs, fmt.Sprintf(format, args...))
}

func (t *take) Errorf(format string, args ...any) {
	t.failures = append(t.failures, fmt.Errorf(format, args...))
}

func (t *take) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func (t *take) play(scene func(*stage)) error {
	ctx, cancel := context.WithTimeout(t.ctx, sceneLimit)
	defer cancel()
	done := make(chan struct{})
	go func() {
		defer close(done)
		cell := t.bed.NewCell(t, testbed.CellOptions{Scale: scale})
		context.AfterFunc(ctx, cell.Close)
		s := &stage{Site: rig.NewSite(cell), take: t}
		defer s.stopNarrating()
		scene(s)
	}()
	<-done
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
	if t.Failed() && t.ctx.Err() == nil {
		fmt.Fprintln(t.out, strings.Join(t.logs, "\n"))
	}
	return errors.Join(t.failures...)
}
