package drivers_test

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr/funcr"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/fencing"
	"github.com/belay-k8s/belay/fencing/failover"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// config is what differs between the tests' controllers.
type config struct {
	failover.Options
	store fencing.StoreOptions
}

var powerOff = config{Options: failover.Options{PowerOff: true, LeaveOff: true}}

// controller is a failover controller with exactly its roles. It fails the test
// if a credential shows in anything that it emits.
type controller struct {
	*failover.Controller
	scene  *scene
	client *testbed.Client
	spans  *tracetest.SpanRecorder

	mu    sync.Mutex
	lines map[string][]string // by channel
}

func (s *scene) controller(cfg config, sources ...source) *controller {
	roles := []string{"failover"}
	if cfg.DeleteGoneNodes {
		roles = append(roles, "failover-delete")
	}
	for _, source := range sources {
		roles = append(roles, source.roles...)
	}
	c := &controller{scene: s, client: s.Client(roles...), spans: tracetest.NewSpanRecorder(), lines: map[string][]string{}}
	host := c.client.Host()
	host.Events, host.TracerProvider = c, sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(c.spans))
	host.Log = funcr.New(func(_, line string) {
		c.note("log", line)
		s.Journal.Notef("%s", line)
	}, funcr.Options{Verbosity: 10})
	s.t.Cleanup(c.wantNoCredential)

	for _, source := range sources {
		fencer, err := source.fencer(host)
		s.Must(err)
		cfg.Fencers = append(cfg.Fencers, failover.Stage{Fencer: fencer, Timeout: source.timeout})
	}
	cfg.store.Namespace, cfg.NodeSelector = s.EvidenceNamespace, standin.CellLabel+"="+s.Name
	cfg.Self, cfg.LookAfter, cfg.UnreadyGrace = failover.OutsideCluster, 2500*time.Millisecond, time.Millisecond
	tokens, err := cancellation.NewManager(host, cancellation.Options{Namespace: s.TokenNamespace})
	s.Must(err)
	store, err := fencing.NewStore(host, cfg.store)
	s.Must(err)
	c.Controller, err = failover.New(host, tokens, store, cfg.Options)
	s.Must(err)
	return c
}

func (c *controller) run() *controller {
	c.scene.background(c.Run)
	return c
}

// stepUntil takes one step of a node after another, as a host with one worker does.
func (c *controller) stepUntil(node, what string, holds func(belay.Progress) bool) {
	c.scene.t.Helper()
	c.scene.Eventually(what, func() error {
		progress, err := c.Step(c.scene.Context(), node)
		c.note("result", fmt.Sprintf("%+v %v", progress, err))
		if err == nil && holds(progress) {
			return nil
		}
		time.Sleep(min(progress.RequeueAfter, 300*time.Millisecond))
		return fmt.Errorf("got %+v, %w", progress, err)
	})
}

// earnBelief reads the victim's sources while it lives.
func (c *controller) earnBelief() {
	c.scene.t.Helper()
	c.stepUntil(c.scene.victim, "a source to read on", func(belay.Progress) bool {
		return c.scene.HasReadOn(c.scene.victim)
	})
}

// stepUntilBlocked steps the victim until it has blockers for just these reasons.
func (c *controller) stepUntilBlocked(want ...belay.Reason) {
	c.scene.t.Helper()
	slices.Sort(want)
	c.stepUntil(c.scene.victim, fmt.Sprint("the blockers ", want), func(progress belay.Progress) bool {
		var got []belay.Reason
		for _, blocker := range progress.Blockers {
			got = append(got, blocker.Reason)
		}
		slices.Sort(got)
		return slices.Equal(slices.Compact(got), want)
	})
}

func (c *controller) Event(_ runtime.Object, _, reason, message string) {
	c.note("Event", reason+": "+message)
}

func (c *controller) note(channel, line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lines[channel] = append(c.lines[channel], line)
}

// emitted returns all that has left the controller, by channel.
func (c *controller) emitted() map[string]string {
	text := map[string]string{}
	for _, span := range c.spans.Ended() {
		text["span"] += fmt.Sprintln(span.Name(), span.Status(), span.Attributes(), span.Events())
	}
	for _, write := range c.client.Writes() {
		text["write"] += fmt.Sprintln(string(write.Body))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for channel, lines := range c.lines {
		text[channel] = strings.Join(lines, "\n")
	}
	return text
}

func (c *controller) wantNoCredential() {
	basic := base64.StdEncoding.EncodeToString([]byte(bmc.Username + ":" + bmc.Password))
	for channel, text := range c.emitted() {
		if strings.Contains(text, bmc.Password) || strings.Contains(text, basic) {
			c.scene.t.Errorf("a %s holds the password:\n%s", channel, text)
		}
	}
}
