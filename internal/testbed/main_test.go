package testbed_test

import (
	"testing"

	"github.com/belay-k8s/belay/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Options{}) }
