package rig

import (
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/internal/testbed/standin"
	"github.com/belay-k8s/belay/internal/testbed/standin/bmc"
)

// AddBMCs gives each node a Redfish BMC, and returns a FencingFile with those as
// a further fencer.
func (s *Site) AddBMCs(config fencingconfig.Config) string {
	stage := fencingconfig.Stage{Redfish: map[string]fencingconfig.BMC{}}
	for _, node := range s.Nodes {
		service := bmc.Start(s.Machine(node), bmc.Options{UUID: s.Machine(node).SystemUUID()})
		s.OnClose(service.Close)
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: node}, Data: service.SecretData()}
		_, err := s.Kube.CoreV1().Secrets(s.EvidenceNamespace).Create(s.Context(), secret, metav1.CreateOptions{})
		s.Must(err)
		stage.Redfish[node] = fencingconfig.BMC{Endpoint: service.URL(), Secret: node}
	}
	config.Fencers = append(config.Fencers, stage)
	return s.FencingFile(config)
}

// FencingFile saves a configuration, confined to the cell, and returns its path.
func (s *Site) FencingFile(config fencingconfig.Config) string {
	config.NodeSelector = standin.CellLabel + "=" + s.Name
	path := filepath.Join(s.Bed.Dir(), s.Unique("fencing.yaml"))
	s.Must(os.WriteFile(path, []byte(config.String()), 0o600))
	return path
}
