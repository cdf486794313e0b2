package migration_test

import (
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/cancellation/cancellationtest"
	"github.com/belay-k8s/belay/cancellation/migration"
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
