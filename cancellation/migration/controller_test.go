package migration_test

import (
	"context"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/cancellation/migration"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/upstream/kubevirt"
)

func TestWrongOptionsAreRefused(t *testing.T) {
	host, tokens := belay.Host{Client: fake.NewSimpleDynamicClient(runtime.NewScheme())}, cancellationtest.New(t).Manager
	for want, opts := range map[string]migration.Options{
		`no role is called "Storage"`: {Roles: []migration.Role{"Storage"}},
		"must not be negative":        {Timeout: -time.Second},
		"under one second":            {NodeDownTimeout: 300},
	} {
		if _, err := migration.New(host, tokens, opts); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	if _, err := migration.New(host, nil, migration.Options{}); err == nil {
		t.Error("a nil manager was accepted")
	}
}

// A copy of a target pod carries its labels into another namespace, and is seen first.
func TestAPodElsewhereCannotPassAMigrationOffAsFinished(t *testing.T) {
	move := vt.Object("kubevirt.io/v1", kubevirt.Migrations.Kind, "theirs", "move", vt.Fields{"spec": vt.Fields{"vmiName": "vm"}})
	vmi := vt.Object("kubevirt.io/v1", kubevirt.VMIs.Kind, "theirs", "vm", vt.Fields{"status": vt.Fields{"phase": "Running", "nodeName": "a"}})
	copied := vt.Object("v1", "Pod", "ours", "copy", vt.Fields{"status": vt.Fields{"phase": "Succeeded"}})
	copied.SetLabels(map[string]string{kubevirt.LabelMigrationUID: string(move.GetUID())})
	copied.SetAnnotations(map[string]string{kubevirt.AnnotationMigrationName: "move"})
	copied.SetOwnerReferences([]metav1.OwnerReference{{Kind: kubevirt.VMIs.Kind, Name: "vm", UID: vmi.GetUID(), Controller: ptr.To(true)}})

	ctx, tokens := context.Background(), cancellationtest.New(t).Manager
	migrations, err := migration.New(vt.Cluster{Nodes: vt.Nodes("a")}.Client(move, vmi, copied).Host(), tokens, migration.Options{MigrationTimeout: time.Minute, NodeDownTimeout: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	if progress, err := migrations.Step(ctx, types.NamespacedName{Namespace: "ours", Name: "move"}); !progress.Done || err != nil {
		t.Fatalf("the copy gave %+v, %v", progress, err)
	}
	progress, err := migrations.Step(ctx, types.NamespacedName{Namespace: "theirs", Name: "move"})
	if token, _ := tokens.Get(ctx, move.GetUID()); progress.Done || token.Subject.Namespace != "theirs" {
		t.Errorf("the migration gave %+v, %v, and has the token %+v", progress, err, token)
	}
}
