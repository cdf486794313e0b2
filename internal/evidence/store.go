package evidence

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/pulse"
)

// Options are those of fencing.StoreOptions.
type Options struct {
	Namespace    string
	AllowAssumed bool
	Heartbeat    pulse.Heartbeat
}

// Store keeps records in the cluster, and judges them by live reads.
type Store struct {
	client   *kube.Client
	opts     Options
	silences *silences
}

// NewStore returns a Store.
func NewStore(host belay.Host, opts Options) (*Store, error) {
	client, err := kube.NewClient(host)
	if err != nil {
		return nil, err
	}
	opts.Namespace = cmp.Or(opts.Namespace, DefaultNamespace)
	if problems := validation.IsDNS1123Label(opts.Namespace); len(problems) > 0 {
		return nil, fmt.Errorf("evidence namespace %q: %s", opts.Namespace, problems[0])
	}
	return &Store{client: client, opts: opts, silences: &silences{clock: client.Clock, nodes: map[string]silence{}}}, nil
}

// Options returns the store's options, with the defaults filled in.
func (s *Store) Options() Options { return s.opts }

// Evidence returns the record that holds for the node at this moment, or nil.
func (s *Store) Evidence(ctx context.Context, node string) (*Record, error) {
	stored, r, err := s.read(ctx, node)
	if stored == nil || err != nil {
		return nil, err
	}
	if r.Strength == Assumed && !s.opts.AllowAssumed {
		return nil, nil
	}
	now, err := s.look(ctx, node)
	if err != nil || !r.notVoided(now) || s.vetoed(ctx, node, now.node, r.Strength) {
		return nil, err
	}
	// An instance that has gone with its Node has no kubelet to wait for.
	if !now.lateFor(stored) && (now.node != nil || r.State != Gone) {
		return nil, nil
	}
	return r.storedIn(stored), nil
}

func (s *Store) vetoed(ctx context.Context, name string, node *corev1.Node, strength string) bool {
	beat, err := s.pulse(ctx, name, node)
	if err != nil {
		return strength == Assumed && !errors.Is(err, ErrNotManaged)
	}
	return beat != pulse.Silent
}

// pulse asks about a deleted Node too: its machine may well run.
func (s *Store) pulse(ctx context.Context, name string, node *corev1.Node) (pulse.State, error) {
	if s.opts.Heartbeat == nil {
		return pulse.Unknown, ErrNotManaged
	}
	return pulse.Read(ctx, s.opts.Heartbeat, cmp.Or(node, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}))
}

// Target is a fencing.Target.
type Target struct {
	Node      *corev1.Node
	Renewed   time.Time
	LateAfter time.Duration
	Late      bool
}

// Target returns nil if there is no such Node.
func (s *Store) Target(ctx context.Context, node string) (*Target, error) {
	now, err := s.look(ctx, node)
	if now.node == nil || err != nil {
		return nil, err
	}
	return &Target{Node: now.node, Renewed: now.renewed(), LateAfter: kube.LateAfter(now.lease), Late: now.late()}, nil
}

// Record stores a reading as evidence. The target must have been read before
// the reading was taken; if the node has shown life since, the error is
// [ErrAlive]. Earlier evidence is replaced, unless it says the same.
func (s *Store) Record(ctx context.Context, target Target, reading Record) (*Record, error) {
	reading.Node, reading.liveness, reading.By = target.Node.Name, livenessOf(target.Node, target.Renewed), s.client.Name
	return s.put(ctx, reading)
}

// Revoke deletes whatever is stored for the node, even if it cannot be read.
func (s *Store) Revoke(ctx context.Context, node string) error {
	stored, _, err := s.read(ctx, node)
	if stored == nil {
		return err
	}
	return kube.ConfigMaps.Delete(ctx, s.client, stored)
}

// RemoveVoid deletes the node's record if the Node exists and has outlived it,
// and returns what the record said, or nil.
func (s *Store) RemoveVoid(ctx context.Context, node string) (*Record, error) {
	stored, r, err := s.read(ctx, node)
	if stored == nil || err != nil {
		return nil, err
	}
	now, err := s.look(ctx, node)
	if now.node == nil || r.notVoided(now) {
		return nil, err
	}
	if err := kube.ConfigMaps.Delete(ctx, s.client, stored); err != nil {
		return nil, err
	}
	return r.storedIn(stored), nil
}

func (s *Store) put(ctx context.Context, r Record) (*Record, error) {
	if err := r.check(); err != nil {
		return nil, fmt.Errorf("cannot record evidence for node %s: %w", r.Node, err)
	}
	fresh, err := r.encode(s.opts.Namespace)
	if err != nil {
		return nil, err
	}
	for attempt := 1; ; attempt++ {
		evidence, err := s.replace(ctx, r, fresh)
		switch taken := apierrors.IsAlreadyExists(err); {
		case taken && attempt == 3:
			return nil, kube.Invalid(kube.ConfigMaps.RefTo(fresh), errors.New("it has the node's name, and is not evidence"))
		case !taken && !kube.IsStale(err) || attempt == 3:
			return evidence, err
		}
	}
}

func (s *Store) replace(ctx context.Context, r Record, fresh *corev1.ConfigMap) (*Record, error) {
	stored, earlier, readErr := s.read(ctx, r.Node)
	if stored == nil && readErr != nil {
		return nil, readErr
	}
	now, err := s.look(ctx, r.Node)
	if err != nil {
		return nil, err
	}
	if !r.notVoided(now) {
		return nil, fmt.Errorf("%w: node %s has changed since it was read", ErrAlive, r.Node)
	}
	if beat, err := s.pulse(ctx, r.Node, now.node); err == nil && beat == pulse.Alive {
		return nil, fmt.Errorf("%w: node %s still writes its second heartbeat", ErrAlive, r.Node)
	}
	if stored != nil {
		if readErr != nil {
			return nil, readErr
		}
		// Replacing leaves a moment with no evidence, so a second process that
		// saw the same keeps the first one's record. An operator who attests
		// again means to cover what has come since.
		same := earlier.liveness == r.liveness && earlier.State == r.State && earlier.Strength == r.Strength
		if same && r.Strength != Attested && now.lateFor(stored) {
			return earlier.storedIn(stored), nil
		}
		if err := kube.ConfigMaps.Delete(ctx, s.client, stored); err != nil {
			return nil, err
		}
	}
	created, err := kube.ConfigMaps.Create(ctx, s.client, fresh)
	if err != nil {
		return nil, err
	}
	return r.storedIn(created), nil
}

// read returns the node's record, and its ConfigMap even if that cannot be decoded. One of
// that name without our label, such as kube-root-ca.crt, is no record.
func (s *Store) read(ctx context.Context, node string) (*corev1.ConfigMap, Record, error) {
	if err := checkNodeName(node); err != nil {
		return nil, Record{}, err
	}
	stored, err := kube.ConfigMaps.Get(ctx, s.client, s.opts.Namespace, node)
	if stored == nil || stored.Labels[Label] != "true" {
		return nil, Record{}, err
	}
	r, err := decodeRecord(stored)
	return stored, r, err
}

// look reads the Node and its Lease.
func (s *Store) look(ctx context.Context, name string) (now nodeRead, err error) {
	if err := checkNodeName(name); err != nil {
		return nodeRead{}, err
	}
	ctx = kube.Live(ctx) // A cache would hide a sign of life.
	if now.node, err = kube.Nodes.Get(ctx, s.client, "", name); err != nil {
		return nodeRead{}, err
	}
	if now.lease, err = kube.Leases.Get(ctx, s.client, corev1.NamespaceNodeLease, name); err != nil {
		return nodeRead{}, err
	}
	now.silentFor = s.silences.measure(name, now)
	return now, nil
}

func checkNodeName(name string) error {
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return fmt.Errorf("%q is not a node name: %s", name, problems[0])
	}
	return nil
}
