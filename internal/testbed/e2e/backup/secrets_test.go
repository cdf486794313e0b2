package backup_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr/funcr"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/cancellation/backup"
	"github.com/belay-k8s/belay/internal/testbed/standin/backups"
)

// sinks hold all that belay has said, by where it said it.
type sinks struct {
	mu   sync.Mutex
	said map[string]string
}

func (s *sinks) add(sink string, values ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.said[sink] += fmt.Sprintf("%+v\n", values)
}

func (s *sinks) Event(object runtime.Object, _, reason, message string) {
	whole, err := json.Marshal(object)
	s.add("Events", string(whole), err, reason, message)
}

func TestNoSecretLeaks(t *testing.T) {
	r := newRig(t, backup.Options{})
	secrets := []string{secretData, base64.StdEncoding.EncodeToString([]byte(secretData)), userData}
	out, spans := &sinks{said: map[string]string{}}, tracetest.NewInMemoryExporter()
	host := r.client.Host()
	host.Events, host.TracerProvider = out, sdktrace.NewTracerProvider(sdktrace.WithSyncer(spans))
	host.Log = funcr.New(func(_, line string) { out.add("log", line) }, funcr.Options{Verbosity: 100})
	var err error
	r.tokens, r.belay, err = r.build(host, backup.Options{})
	r.Must(err)
	r.run()

	// An error's text may quote what it failed on.
	b, _ := r.uploading("nightly")
	resume := r.harvester.Pause()
	r.patch(backups.Backups, "nightly", `{"status": {"error": {"message": %[1]q}, "conditions": [{"type": "Ready", "status": "False", "message": %[1]q}]}}`, secretData)
	status, err := json.Marshal(b.object())
	r.Must(err)
	for _, secret := range secrets {
		if !strings.Contains(string(status), secret) {
			t.Fatalf("the backup does not hold %q, so nothing could leak it", secret)
		}
	}
	b.awaitBlocker(backup.ReasonFailing)
	note := func(progress belay.Progress, err error) { out.add("results", progress, err) }
	r.harvester.Webhooks.SetDown(true)
	note(b.abort())
	b.awaitBlocker(belay.ReasonWebhookUnavailable)
	r.harvester.Webhooks.SetDown(false)
	b.awaitBlocker(backup.ReasonFinalizer)
	note(b.step())
	resume()
	b.awaitOutcome(cancellation.Aborted, cancellation.CauseRequested)

	for _, span := range spans.GetSpans() {
		text, err := json.Marshal(span)
		out.add("spans", string(text), err)
	}
	for _, w := range r.client.Writes() {
		out.add("Leases", string(w.Body))
	}
	out.mu.Lock()
	defer out.mu.Unlock()
	for _, sink := range []string{"log", "Events", "Leases", "spans", "results"} {
		if !strings.Contains(out.said[sink], "nightly") {
			t.Errorf("the %s say nothing of the backup: %s", sink, out.said[sink])
		}
		for _, secret := range secrets {
			if strings.Contains(out.said[sink], secret) {
				t.Errorf("%q is in the %s: %s", secret, sink, out.said[sink])
			}
		}
	}
}
