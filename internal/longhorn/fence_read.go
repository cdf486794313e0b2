package longhorn

import (
	"cmp"
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/internal/kube"
	lh "github.com/belay-k8s/belay/internal/upstream/longhorn"
)

// Longhorn's resources as a fence reads them, which is always live.
var (
	engineProcesses  = kube.Resource[process]{GVR: lh.Engines.GVR, Kind: lh.Engines.Kind}
	replicaProcesses = kube.Resource[process]{GVR: lh.Replicas.GVR, Kind: lh.Replicas.Kind}
)

// process is an Engine or a Replica, with fields that the mirrors of those need not keep.
type process struct {
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		VolumeName  string `json:"volumeName"`
		NodeID      string `json:"nodeID"`
		DesireState string `json:"desireState"`
		Active      bool   `json:"active"`
		NoCounter   bool   `json:"revisionCounterDisabled"`
		// An engine's.
		SalvageRequested bool `json:"salvageRequested"`
		// A replica's.
		Directory string `json:"dataDirectoryName"`
		HealthyAt string `json:"healthyAt"`
		FailedAt  string `json:"failedAt"`
	} `json:"spec"`
	Status struct {
		State           string `json:"currentState"`
		UUID            string `json:"uuid"`
		InstanceManager string `json:"instanceManagerName"`
		// An engine's.
		SalvageExecuted bool              `json:"salvageExecuted"`
		Modes           map[string]string `json:"replicaModeMap"`
	} `json:"status"`
}

// dataPlane is one volume's objects. Its tickets and volume are nil if there are none.
type dataPlane struct {
	tickets           *lh.Attachment
	volume            *lh.Volume
	engines, replicas []*process
	// managers, ready and cordoned are the whole cluster's, by name.
	managers        map[string]*lh.InstanceManager
	ready, cordoned map[string]bool
}

// readPlanes reads in the order of fetch, and returns a plane for each handle.
func (b *Backend) readPlanes(ctx context.Context, handles []string) (map[string]*dataPlane, error) {
	ctx = kube.Live(ctx)
	planes, managers, ready, cordoned := map[string]*dataPlane{}, map[string]*lh.InstanceManager{}, map[string]bool{}, map[string]bool{}
	for _, handle := range handles {
		planes[handle] = &dataPlane{managers: managers, ready: ready, cordoned: cordoned}
	}
	if len(handles) == 0 {
		return planes, nil
	}
	if mustList(handles) {
		handles = nil
	}
	of := func(handle string) *dataPlane { return cmp.Or(planes[handle], &dataPlane{}) }
	tickets, err := byName(ctx, b, lh.Attachments, handles)
	if err != nil {
		return nil, err
	}
	for _, t := range tickets {
		of(t.Name).tickets = t
	}
	var volumes []*lh.Volume
	var engines, replicas []*process
	if err := kube.Together(
		func() (err error) { volumes, err = byName(ctx, b, lh.Volumes, handles); return err },
		func() (err error) { engines, err = byLabel(ctx, b, engineProcesses, handles); return err },
		func() (err error) { replicas, err = byLabel(ctx, b, replicaProcesses, handles); return err },
	); err != nil {
		return nil, err
	}
	for _, v := range volumes {
		of(v.Name).volume = v
	}
	for _, e := range engines {
		plane := of(e.Spec.VolumeName)
		plane.engines = append(plane.engines, e)
	}
	for _, r := range replicas {
		plane := of(r.Spec.VolumeName)
		plane.replicas = append(plane.replicas, r)
	}
	return planes, kube.Together(func() error {
		found, err := lh.InstanceManagers.List(ctx, b.client, b.namespace, kube.All)
		for _, m := range found {
			managers[m.Name] = m
		}
		return err
	}, func() error {
		nodes, err := kube.Nodes.List(ctx, b.client, "", kube.All)
		for _, node := range nodes {
			ready[node.Name], cordoned[node.Name] = kube.NodeReady(node), node.Spec.Unschedulable
		}
		return err
	})
}
