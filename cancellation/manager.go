package cancellation

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/types"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/telemetry"
)

// Options configure a Manager. Managers that share tokens must agree on the first
// two. Any of them may collect a token, so the shortest of their periods applies.
type Options struct {
	// Namespace holds the Leases. The default is "harvester-system".
	Namespace string
	// NamePrefix defaults to "harvester-cancellation-".
	NamePrefix string
	// Leases, if set, is used instead of the host's client. It must be for
	// Namespace.
	Leases leases.Client

	// Retention is how long a settled token stays for people to read. The default
	// is an hour. One that Own opened also stays for as long as its subject exists.
	Retention time.Duration
	// AbandonAfter is how long an unsettled token goes unattended before it is
	// collected, unless its operation may still run. The default is a week.
	AbandonAfter time.Duration
	// DeletionGrace is how long the finalizer holds a deleted Lease for its
	// outcome. The default is five minutes. A cancelled token waits until it is
	// abandoned instead, since its Lease is the only record of the cancel.
	DeletionGrace time.Duration

	// WatchTimeout is how often the watch is resumed. One that has silently
	// stalled is replaced about a quarter later. The default is 30 seconds.
	WatchTimeout time.Duration
	// Patience is how long past the end of its window a Context waits for the API
	// server before it ends as "OutOfTouch". The default is a second.
	Patience time.Duration
}

func (o *Options) complete() error {
	o.Namespace, o.NamePrefix = cmp.Or(o.Namespace, leases.DefaultNamespace), cmp.Or(o.NamePrefix, defaultNamePrefix)
	o.Retention, o.AbandonAfter = cmp.Or(o.Retention, time.Hour), cmp.Or(o.AbandonAfter, 7*24*time.Hour)
	o.DeletionGrace, o.Patience = cmp.Or(o.DeletionGrace, 5*time.Minute), cmp.Or(o.Patience, time.Second)
	if min(o.Retention, o.AbandonAfter, o.DeletionGrace, o.WatchTimeout, o.Patience) < 0 {
		return errors.New("cancellation.Options: a duration is negative")
	}
	const anyUID = "00000000-0000-0000-0000-000000000000"
	return invalid("name prefix", o.NamePrefix, validation.IsDNS1123Subdomain(o.NamePrefix+anyUID))
}

// Manager opens, follows and decides the tokens of one namespace. A process needs
// one, and may use it from any goroutine. Tokens are named by their subject's UID.
//
// Its requests are live, retry passing failures for ten seconds, and may be
// repeated safely. Where there is no token, the error is ErrNotFound.
type Manager struct {
	client    *kube.Client
	opts      Options
	store     *leases.Store
	telemetry *telemetry.Instruments
	cache     *cache
	// warned holds the recent warnings of tokens that cannot be used.
	warned *utilcache.LRUExpireCache
	// The requests of Do and Own are routine, but for renewals and cancels.
	routine, urgent priorityLimiter
}

// NewManager does no I/O. The host needs no Client if opts has Leases.
func NewManager(host belay.Host, opts Options) (*Manager, error) {
	if err := opts.complete(); err != nil {
		return nil, err
	}
	store, err := leases.NewStore(host, opts.Namespace, leases.StoreOptions{Leases: opts.Leases})
	if err != nil {
		return nil, err
	}
	instruments, err := telemetry.New(host)
	if err != nil {
		return nil, fmt.Errorf("create metrics: %w", err)
	}
	m := &Manager{client: &kube.Client{Host: kube.WithDefaults(host)}, opts: opts, store: store, telemetry: instruments}
	m.routine, m.urgent = make(priorityLimiter, 4), make(priorityLimiter, 8)
	m.cache, m.warned = newCache(m), utilcache.NewLRUExpireCacheWithClock(1024, m.client.Clock)
	return m, nil
}

// Now returns the API server's time, to about half a second. It makes a request
// at first, and then once in ten minutes.
func (m *Manager) Now(ctx context.Context) (time.Time, error) { return m.store.Now(ctx) }

// Get reads the token as it is recorded, and writes nothing. To act on its state,
// use Resolve.
func (m *Manager) Get(ctx context.Context, uid types.UID) (Token, error) {
	name, err := m.leaseName(uid)
	if err != nil {
		return Token{}, err
	}
	var found *coordinationv1.Lease
	if _, remembered := m.fromMemory(ctx); remembered {
		_, found = m.cache.guess(uid)
	} else if found, err = m.store.Get(ctx, name); err != nil {
		return Token{}, err
	}
	if found == nil {
		return Token{}, m.notFound(uid)
	}
	return decode(found, m.opts.NamePrefix)
}

// List reads every token, oldest first. Leases that cannot be understood hold up
// no others: it returns the rest, with an error for each, joined.
func (m *Manager) List(ctx context.Context) ([]Token, error) {
	tokens, malformed, err := m.list(ctx)
	if err != nil {
		return nil, err
	}
	return tokens, errors.Join(malformed...)
}

func (m *Manager) list(ctx context.Context) (tokens []Token, malformed []error, err error) {
	if _, remembered := m.fromMemory(ctx); remembered {
		tokens, malformed = m.cache.all()
		return oldestFirst(tokens), malformed, nil
	}
	leases, err := m.store.List(ctx, tokenSelector)
	for i := range leases {
		if _, ours := m.subjectUID(leases[i].Name); !ours {
			continue
		}
		if token, err := decode(&leases[i], m.opts.NamePrefix); err != nil {
			malformed = append(malformed, err)
		} else {
			tokens = append(tokens, token)
		}
	}
	return oldestFirst(tokens), malformed, err
}

// Find returns the tokens whose subject has that kind, namespace and name, oldest
// first: a name can be reused. It is for a handler whose object has gone. While
// Run is in sync it answers from memory, which includes this manager's own writes.
func (m *Manager) Find(ctx context.Context, subject belay.Ref) ([]Token, error) {
	if tokens, ok := m.cache.find(subject); ok {
		return oldestFirst(tokens), nil
	}
	tokens, _, err := m.list(ctx)
	return slices.DeleteFunc(tokens, func(t Token) bool { return t.Subject.Ref() != subject }), err
}

func oldestFirst(tokens []Token) []Token {
	slices.SortFunc(tokens, func(a, b Token) int {
		return cmp.Or(a.Opened.Compare(b.Opened), cmp.Compare(a.Subject.UID, b.Subject.UID))
	})
	return tokens
}

const tokenSelector = labelToken + "=true"

func (m *Manager) leaseName(uid types.UID) (string, error) {
	if uid == "" {
		return "", errors.New("the subject's UID is empty")
	}
	name := m.opts.NamePrefix + string(uid)
	return name, invalid("the subject's UID makes the Lease name", name, validation.IsDNS1123Subdomain(name))
}

func (m *Manager) subjectUID(leaseName string) (types.UID, bool) {
	uid, ok := strings.CutPrefix(leaseName, m.opts.NamePrefix)
	return types.UID(uid), ok
}

func (m *Manager) leaseRef(uid types.UID) belay.Ref {
	return kube.Leases.Ref(m.opts.Namespace, m.opts.NamePrefix+string(uid))
}

func (m *Manager) notFound(uid types.UID) error {
	return fmt.Errorf("%s: %w", m.leaseRef(uid), ErrNotFound)
}
