// These tests put the drivers that talk to hardware before their peers, on
// loopback. They need no control plane.
package power_test

import (
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic/fake"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/testbed/e2e/drivers/rig"
)

func TestMain(m *testing.M) {
	rig.FindAgents()
	os.Exit(m.Run())
}

const (
	nodeName = "node-1"
	ownUUID  = "00112233-4455-6677-8899-aabbccddeeff"
)

var secretName = types.NamespacedName{Namespace: "belay-fencing", Name: "bmc"}

func hostWith(data map[string][]byte) belay.Host {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: secretName.Namespace, Name: secretName.Name}, Data: data}
	return belay.Host{Client: fake.NewSimpleDynamicClient(scheme.Scheme, secret)}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
