package fencingtest_test

import (
	"testing"

	"github.com/belay-k8s/belay/fencing/fencingtest"
)

func TestRelays(t *testing.T) { fencingtest.Run(t, newRig) }
