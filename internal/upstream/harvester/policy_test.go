package harvester_test

import (
	"context"
	"testing"
	"time"

	"github.com/belay-k8s/belay/internal/kube"
	vt "github.com/belay-k8s/belay/internal/testsupport/volumetest"
	"github.com/belay-k8s/belay/internal/upstream/harvester"
)

func TestAnOmittedMigrationTimeoutIsReadAsHarvesterReadsIt(t *testing.T) {
	const before17, since17 = `{"enable":true,"period":300}`, `{"enable":true,"period":15,"vmMigrationTimeout":180}`
	for _, c := range []struct {
		value, byDefault string
		want             int
	}{
		{``, since17, 195},
		{`{"enable":true,"period":15}`, since17, 195},
		{`{"enable":true,"period":15,"vmMigrationTimeout":0}`, since17, 195},
		{`{"enable":true,"period":15,"vmMigrationTimeout":60}`, since17, 75},
		{`{"enable":false,"period":15}`, since17, 0},
		{`{"enable":true}`, since17, 0},
		{``, before17, 300},
		{`{"enable":true,"period":15}`, before17, 15},
	} {
		setting := vt.Object(harvester.GroupVersion.String(), "Setting", "", harvester.ForceResetSetting, vt.Fields{"value": c.value, "default": c.byDefault})
		client, err := kube.NewClient(vt.Cluster{}.Client(setting).Host())
		if err != nil {
			t.Fatal(err)
		}
		if got, err := harvester.ReadForceResetPolicy(context.Background(), client); err != nil || got.After != time.Duration(c.want)*time.Second {
			t.Errorf("%s by default %s: got %+v, %v; want %d s", c.value, c.byDefault, got, err, c.want)
		}
	}
}
