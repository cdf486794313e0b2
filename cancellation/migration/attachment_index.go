package migration

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/clock"
	"k8s.io/utils/lru"

	"github.com/belay-k8s/belay/internal/kube"
)

// relistInterval is the least time between two shared lists.
const relistInterval = 2 * time.Second

// errNotListed leaves the disks for a later pass.
var errNotListed = errors.New("no list of the attachments is recent enough")

// nodesByVolume holds the nodes of each PersistentVolume's attachments.
type nodesByVolume map[string][]string

// attachmentIndex shares one cluster-wide list of VolumeAttachments among the migrations
// whose target is unknown, of which calling off a drain makes hundreds.
// It only says where to look.
type attachmentIndex struct {
	clock clock.PassiveClock

	mu sync.Mutex
	// begun counts the lists that were started, and shown is the number of the
	// one in nodes.
	begun, shown int
	began        time.Time
	nodes        nodesByVolume
	// needs holds the number of the first list that is late enough, by question.
	needs *lru.Cache
}

// listRequest is asked anew when the migration is over, and can get no more pods.
type listRequest struct {
	migration types.UID
	over      bool
}

func newAttachmentIndex(clock clock.PassiveClock) *attachmentIndex {
	return &attachmentIndex{clock: clock, needs: lru.New(remembered)}
}

// after returns a list that began after the question was first asked.
func (c *attachmentIndex) after(q listRequest, list func() (nodesByVolume, error)) (nodesByVolume, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	stored, _ := c.needs.Get(q)
	need, asked := stored.(int)
	if !asked {
		need = c.begun + 1
		c.needs.Add(q, need)
	}
	if c.shown >= need {
		return c.nodes, nil
	}
	if c.begun > 0 && c.clock.Since(c.began) < relistInterval {
		return nil, errNotListed
	}
	c.begun, c.began = c.begun+1, c.clock.Now()
	number := c.begun

	c.mu.Unlock()
	nodes, err := list()
	c.mu.Lock()
	if err == nil && number > c.shown {
		c.shown, c.nodes = number, nodes
	}
	return nodes, err
}

// attachedNodes waits for a shared list only if a token ensures that another step follows.
func (p *pass) attachedNodes(ctx context.Context) (nodesByVolume, error) {
	list := func() (nodesByVolume, error) {
		attachments, err := kube.Attachments.List(ctx, p.client, "", kube.All)
		nodes := nodesByVolume{}
		for _, attachment := range attachments {
			nodes[kube.VolumeOf(attachment)] = append(nodes[kube.VolumeOf(attachment)], attachment.Spec.NodeName)
		}
		return nodes, err
	}
	if kube.IsCached(ctx) || p.opts.DryRun || p.token.Lease.Name == "" {
		return list()
	}
	return p.attachmentIndex.after(listRequest{p.subject.UID, p.over()}, list)
}
