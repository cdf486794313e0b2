package longhorn_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/belay-k8s/belay/internal/longhorn"
	"github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/volume"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func backendOf(client volumetest.Client) *longhorn.Backend {
	return must(longhorn.New(client.Host(), longhorn.Options{}))
}

func TestRecordedSnapshots(t *testing.T) {
	read := func(snapshot string) longhorn.State {
		objects := volumetest.Recorded(t, "observed/longhorn/objects/"+snapshot+"/*.yaml")
		return must(backendOf(volumetest.Cluster{}.Client(objects...)).Read(context.Background(), "vol"))
	}
	for _, snapshot := range []string{"attached", "rolled-back"} {
		s := read(snapshot)
		want(t, snapshot, s.AttachedOnlyTo("node-1"))
		want(t, snapshot+": the target", s.Detached("node-2"))
		want(t, snapshot+": diagnosis", s.Diagnose())
	}
	s := read("mid-migration")
	want(t, "mid-migration", s.AttachedOnlyTo("node-1"),
		longhorn.ReasonTicketRemains, longhorn.ReasonMigrating, longhorn.ReasonEngineRemains, longhorn.ReasonReplicaRemains)
	want(t, "mid-migration: diagnosis", s.Diagnose())
	got := fmt.Sprint(s.Published(), len(s.Engines), len(s.Replicas), s.EffectOfRemoving("node-1"), s.EffectOfRemoving("node-2"), " ", s.Owner)
	if got != "[node-1 node-2] 2 6 commit roll back node-1" {
		t.Errorf("mid-migration: got %s", got)
	}
}

func TestAbsenceIsToldFromIgnorance(t *testing.T) {
	ctx := context.Background()
	cluster := volumetest.Cluster{Nodes: volumetest.Nodes("a")}
	if s := must(backendOf(cluster.Client()).Read(ctx, "vol")); s.Presence != longhorn.NoSuchVolume {
		t.Errorf("without the volume: got presence %d", s.Presence)
	}

	host := cluster.Client().Host()
	host.LonghornNamespace = "storage"
	elsewhere := must(longhorn.New(host, longhorn.Options{}))
	if _, err := elsewhere.Read(ctx, "vol"); err == nil || !strings.Contains(err.Error(), "Namespace storage: it has no Longhorn node") {
		t.Errorf("in the wrong namespace: got %v", err)
	}
	if _, err := elsewhere.Read(ctx, ""); err == nil {
		t.Error("an empty handle was accepted")
	}
	host.LonghornNamespace = "Not/One"
	if _, err := longhorn.New(host, longhorn.Options{}); err == nil {
		t.Error("a malformed namespace was accepted")
	}

	cluster.NoLonghorn = true
	if s := must(backendOf(cluster.Client()).Read(ctx, "vol")); s.Presence != longhorn.NotInstalled {
		t.Errorf("without the CRDs: got presence %d", s.Presence)
	}
	if _, err := backendOf(cluster.Client()).Observe(ctx); !errors.Is(err, volume.ErrBackendAbsent) {
		t.Errorf("Observe without the CRDs: got %v", err)
	}
}

func TestReadSeesManagersAndRebuilds(t *testing.T) {
	disk := volumetest.Attached("disk", volumetest.Using("a"))
	disk.Rebuilding = true
	cluster := volumetest.Cluster{Nodes: []volumetest.Node{{Name: "a", ManagerDown: true}}, Disks: []volumetest.Disk{disk}}
	s := must(backendOf(cluster.Client()).Read(context.Background(), disk.Handle()))
	want(t, "Diagnose", s.Diagnose(), longhorn.ReasonManagerDown, longhorn.ReasonRebuilding)
	want(t, "AttachedOnlyTo", s.AttachedOnlyTo("a"))
}

func TestAnImpossibleHandleHidesNoOtherVolume(t *testing.T) {
	ctx, disk := context.Background(), volumetest.Attached("disk", volumetest.Using("a"))
	backend := backendOf(volumetest.Cluster{Nodes: volumetest.Nodes("a"), Disks: []volumetest.Disk{disk}}.Client())
	for _, handle := range []string{"pool/disk", "two words", strings.Repeat("x", 64)} {
		good, bad := volume.Volume{Driver: longhorn.Driver, Handle: disk.Handle()}, volume.Volume{Driver: longhorn.Driver, Handle: handle}
		states, err := backend.ReadVolumes(ctx, good, bad)
		if err != nil || len(states[good].Engines) != 1 || states[bad].Presence != longhorn.NoSuchVolume {
			t.Errorf("with %q: got %+v, %v", handle, states, err)
		}
	}
}
