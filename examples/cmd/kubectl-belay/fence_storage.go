package main

import (
	"cmp"
	"context"
	"strings"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/storagefence"
)

type storageView struct {
	// Volumes are the PersistentVolumes whose fence is proven.
	Volumes []string `json:"volumes"`
	// Blocker is set if the node is back on the same boot.
	Blocker *belay.Blocker `json:"blocker,omitempty"`
}

// storageView only warns of a failure, which must not hide the evidence.
func (f *fencer) storageView(ctx context.Context) *storageView {
	view, err := f.readStorageFence(ctx)
	if err != nil {
		writeLine(f.ErrOut, "Cannot read whether it is fenced at the storage: %v", err)
	}
	return view
}

func (f *fencer) readStorageFence(ctx context.Context) (*storageView, error) {
	client, err := kube.NewClient(f.host)
	if err != nil {
		return nil, err
	}
	fence, _, err := storagefence.Read(ctx, client, f.evidenceNamespace, f.node.Name)
	if fence == nil {
		return nil, err
	}
	node, err := kube.Nodes.Get(ctx, client, "", f.node.Name)
	if err != nil || fence.Ended(node) {
		return nil, err
	}
	view := &storageView{Volumes: append([]string{}, fence.Covered()...)}
	if kube.NodeReady(node) {
		view.Blocker = new(fence.RebootRequired())
	}
	return view, nil
}

func (f *fencer) sayStorage(view *storageView) {
	if view == nil {
		return
	}
	f.say("%s: fenced at the storage until it reboots. Covered: %s", shortRef(f.node.ref()), cmp.Or(strings.Join(view.Volumes, ", "), "no volume yet"))
	if view.Blocker != nil {
		f.sayBlockers([]belay.Blocker{*view.Blocker})
	}
}
