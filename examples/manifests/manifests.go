// Package manifests holds the roles that belay ships, for the programs that check them.
// The folder is also the kustomize manifests and the Helm chart.
package manifests

import (
	"embed"
	"errors"
	"io"
	"slices"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/belay-k8s/belay/examples/internal/operations"
)

//go:embed rbac/*.yaml
var files embed.FS

var rights = map[string][]string{
	"owner":      {"migration-owner"},
	"compute":    {"migration-compute"},
	"storage":    {"migration-storage"},
	"migration":  {"migration-owner", "migration-compute", "migration-storage"},
	"teardown":   {"teardown"},
	"evacuation": {"evacuation", "migration-owner"},
	"backup":     {"backup"},
	"failover":   {"failover"},
	"status":     {"explain"},
}

// Rights names the files in rbac that a controller with those roles needs.
func Rights(roles ...string) []string {
	names := []string{"controller", "tokens", "evidence-reader"}
	for _, role := range roles {
		row, _ := operations.Named(role)
		names = slices.Concat(names, rights[role], row.Rights)
	}
	return names
}

// Roles returns the Roles and ClusterRoles of a file in rbac.
func Roles(name string) (roles []rbacv1.Role, err error) {
	file, err := files.Open("rbac/" + name + ".yaml")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	for decoder := yaml.NewYAMLToJSONDecoder(file); ; {
		var role rbacv1.Role
		if err := decoder.Decode(&role); errors.Is(err, io.EOF) {
			return roles, nil
		} else if err != nil {
			return nil, err
		}
		roles = append(roles, role)
	}
}
