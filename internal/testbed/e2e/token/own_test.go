package token_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/cancellation"
	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

var uploader = cancellation.Participant{Name: "uploader"}

func (c cell) export(name string) cancellation.Spec {
	job, err := c.Kube.CoreV1().ConfigMaps(c.TokenNamespace).Create(c.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	c.Must(err)
	return cancellation.Spec{Subject: cancellation.Subject{APIVersion: "v1", Kind: "ConfigMap", Namespace: job.Namespace, Name: name, UID: job.UID}, Participants: []cancellation.Participant{uploader}}
}

// process is one side of an export. It dies at one of its writes, and is started again.
type process struct {
	cell
	client *testbed.Client
	// dieAt counts both ends of each write, from 1.
	dieAt, passed atomic.Int64
	dead          atomic.Bool
	kill          atomic.Pointer[context.CancelFunc]
	// made is whether its work exists.
	made atomic.Bool
}

func (c cell) process() *process {
	p := &process{cell: c, client: c.Client("tokens", "example-export")}
	point := func(testbed.Write) error {
		if !p.dead.Load() && p.passed.Add(1) == p.dieAt.Load() {
			p.dead.Store(true)
			(*p.kill.Load())()
		}
		if p.dead.Load() {
			return apierrors.NewBadRequest("killed") // Not worth a retry.
		}
		return nil
	}
	p.client.Before(point)
	p.client.After(point)
	return p
}

func (p *process) run(call func(context.Context, *cancellation.Manager) error) error {
	for {
		ctx, kill := context.WithCancel(p.Context())
		p.kill.Store(&kill)
		p.dead.Store(false)
		m := p.manager(p.client.Host(), cancellation.Options{})
		var running sync.WaitGroup
		running.Go(func() { _ = m.Run(ctx) })
		err := call(ctx, m)
		kill()
		if running.Wait(); !p.dead.Load() {
			return err
		}
	}
}

func (p *process) set(made bool) func(context.Context) error {
	return func(context.Context) error {
		p.made.Store(made)
		return nil
	}
}

func TestAnExportEndsRightlyWhoeverDiesAtWhicheverWrite(t *testing.T) {
	for _, want := range []cancellation.Outcome{cancellation.Completed, cancellation.Aborted} {
		for _, victim := range []string{"owner", "uploader"} {
			t.Run(fmt.Sprint(want, "/", victim), func(t *testing.T) {
				t.Parallel()
				c := newCell(t)
				owner, participant := c.process(), c.process()
				dying, admin := map[string]*process{"owner": owner, "uploader": participant}[victim], c.manager(c.Host("tokens"), cancellation.Options{})
				point, first := int64(1), c.export("export")
				for ; ; point++ {
					// Each is a retry of the one before, on the same object.
					spec := first
					spec.Subject = first.Subject.Operation("", int(point))
					dying.passed.Store(0)
					dying.dieAt.Store(point)
					owner.made.Store(false)
					participant.made.Store(false)

					upload := func(ctx context.Context) error {
						if participant.made.Store(true); want == cancellation.Completed {
							return nil
						}
						_, err := admin.Cancel(c.Context(), spec.Subject.UID, cancellation.CauseRequested, "")
						<-ctx.Done()
						return err
					}
					undoLast := func(ctx context.Context) error {
						if participant.made.Load() {
							t.Errorf("point %d: the owner undid its work before the uploader", point)
						}
						return owner.set(false)(ctx)
					}
					uploaded := make(chan error, 1)
					go func() {
						uploaded <- participant.run(func(ctx context.Context, m *cancellation.Manager) error {
							return m.Do(ctx, spec.Subject.UID, uploader, upload, participant.set(false))
						})
					}()
					var token cancellation.Token
					c.Must(owner.run(func(ctx context.Context, m *cancellation.Manager) (err error) {
						token, err = m.Own(ctx, spec, owner.set(true), undoLast)
						return err
					}))
					c.Must(<-uploaded)
					if kept := want == cancellation.Completed; token.Outcome != want || owner.made.Load() != kept || participant.made.Load() != kept {
						t.Errorf("point %d: %s, with the owner's work %t and the uploader's %t", point, token.Outcome, owner.made.Load(), participant.made.Load())
					}
					if dying.passed.Load() < point {
						break
					}
				}
				if t.Logf("%d points", point-1); point < 4 {
					t.Error("too few writes were seen")
				}
			})
		}
	}
}

func TestAnOwnerNamesASubjectThatItCannotRead(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	m, spec := c.running(c.Host("tokens"), cancellation.Options{}), c.export("export")
	if _, err := m.Own(c.Context(), spec, nil, nil); err == nil || m.Check(spec.Subject.UID) != cancellation.Absent {
		t.Errorf("with no right to the subject: got %v, and the token is %s", err, m.Check(spec.Subject.UID))
	}
}

func TestAFinishedExportIsRememberedForAsLongAsItsSubjectExists(t *testing.T) {
	t.Parallel()
	c := newCell(t)
	client, spec := c.Client("tokens", "example-export"), c.export("export")
	spec.Participants = nil
	m := c.running(client.Host(), cancellation.Options{Retention: time.Second, AbandonAfter: time.Second})
	var runs int
	work := func(context.Context) error { runs++; return nil }
	c.ok(m.Own(c.Context(), spec, work, nil))

	var looks atomic.Int64
	client.Intercept(func(r *http.Request) error {
		if strings.HasSuffix(r.URL.Path, "/configmaps/export") {
			looks.Add(1)
		}
		return nil
	})
	c.Until("the collector to come back", func() bool { return looks.Load() >= 2 })
	if token := c.ok(m.Own(c.Context(), spec, work, nil)); token.Outcome != cancellation.Completed || runs != 1 {
		t.Errorf("the outcome is %q, and the work ran %d times", token.Outcome, runs)
	}
	c.Must(c.Kube.CoreV1().ConfigMaps(c.TokenNamespace).Delete(c.Context(), "export", metav1.DeleteOptions{}))
	c.AwaitGone(standin.Leases, c.TokenNamespace, leaseName(spec.Subject.UID))
}

func TestFortyExportsOutlastTheirWindowOnADefaultClient(t *testing.T) {
	testbed.Long(t)
	t.Parallel()
	c := newCell(t)
	owner := c.running(c.Client("tokens", "example-export").Limited(), cancellation.Options{})
	participant := c.running(c.Client("tokens").Limited(), cancellation.Options{})
	const jobs, window = 40, 30 * time.Second
	var running sync.WaitGroup
	began := time.Now()
	for i := range jobs {
		spec, want := c.export(fmt.Sprint("export-", i)), cancellation.Completed
		if spec.Window = window; i%10 == 0 {
			want = cancellation.Aborted
		}
		// It works until two windows have been renewed away.
		work := func(ctx context.Context) error {
			c.Within(5*time.Minute, "two windows to pass", func() error {
				if token := ctx.(*cancellation.Context).Token(); ctx.Err() == nil && token.Renewed.Sub(token.Opened) < 2*window {
					return errors.New("not yet")
				}
				return nil
			})
			if want == cancellation.Aborted {
				_, err := c.Kube.CoreV1().ConfigMaps(c.TokenNamespace).Update(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
					Name: spec.Subject.Name, Annotations: map[string]string{cancellation.AnnotationAbort: ""},
				}}, metav1.UpdateOptions{})
				<-ctx.Done()
				return err
			}
			return ctx.Err()
		}
		running.Go(func() {
			if err := participant.Do(c.Context(), spec.Subject.UID, uploader, work, nil); err != nil {
				t.Errorf("%s: the uploader: %v", spec.Subject.Name, err)
			}
		})
		running.Go(func() {
			if token, err := owner.Own(c.Context(), spec, nil, nil); err != nil || token.Outcome != want {
				t.Errorf("%s ended as %q: %v, %v", spec.Subject.Name, token.Outcome, token.Cause, err)
			}
		})
	}
	running.Wait()
	t.Logf("all ended within %s", time.Since(began).Round(time.Second))
}
