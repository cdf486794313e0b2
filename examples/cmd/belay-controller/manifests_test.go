package main

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/belay-k8s/belay/examples/internal/operations"
	"github.com/belay-k8s/belay/examples/internal/rig"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed"
)

const manifests = "../../manifests"

// manifest has the fields that matter here, of every kind.
type manifest struct {
	rbacv1.Role
	RoleRef  rbacv1.RoleRef
	Subjects []rbacv1.Subject
	Spec     appsv1.DeploymentSpec
}

func render(cell *testbed.Cell, dir string) (objects []manifest) {
	text, err := cell.Kubectl("kustomize", dir)
	cell.Must(err)
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		var object manifest
		err := decoder.Decode(&object)
		if errors.Is(err, io.EOF) {
			return objects
		}
		cell.Must(err)
		objects = append(objects, object)
	}
}

// everything returns an overlay with every component that the cluster can take.
func everything(t *testing.T, cell *testbed.Cell) string {
	root := t.TempDir()
	cell.Must(os.CopyFS(root, os.DirFS(manifests)))
	components, err := os.ReadDir(root + "/components")
	cell.Must(err)
	text := "resources: [../base]\nconfigMapGenerator: [{name: belay-fencing, namespace: belay-system, files: [fencing.yaml]}]\ncomponents:\n"
	for _, component := range components {
		if name := component.Name(); (name == "policies" || name == "taint-guard") && !cell.ServesPolicies() {
			continue
		}
		text += "- ../components/" + component.Name() + "\n"
	}
	cell.Must(os.WriteFile(root+"/example/kustomization.yaml", []byte(text), 0o600))
	return filepath.Join(root, "example")
}

// The other tests run the controller with the rights that rig.Rights names.
func TestTheManifestsGrantExactlyWhatTheirFlagsNeed(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	for dir, grants := range map[string][]string{
		manifests + "/base":    nil,
		manifests + "/example": {"fencer-power"},
		everything(t, cell):    {"backup-delete-vm", "failover-delete", "fencer-longhorn", "fencer-medik8s", "fencer-network", "fencer-power", "fencer-seeder"},
	} {
		objects := render(cell, dir)
		var o options
		flags := pflag.NewFlagSet(dir, pflag.ContinueOnError)
		o.bind(flags)
		defined, granted, needed := map[string][]rbacv1.PolicyRule{}, map[string][]rbacv1.PolicyRule{}, map[string][]rbacv1.PolicyRule{}
		for _, object := range objects {
			switch object.Kind {
			case "Role", "ClusterRole":
				defined[object.Namespace+"/"+object.Name] = object.Rules
			case "Deployment":
				cell.Must(flags.Parse(object.Spec.Template.Spec.Containers[0].Args))
			}
			if grants == nil && object.Namespace == "medik8s-leases" {
				t.Errorf("%s needs the namespace %s", dir, object.Namespace)
			}
		}
		for _, object := range objects {
			if key := object.Namespace + "/" + object.RoleRef.Name; object.RoleRef.Name != "" {
				granted[key] = defined[key]
				if want := []rbacv1.Subject{{Kind: "ServiceAccount", Name: programName, Namespace: "belay-system"}}; !cmp.Equal(object.Subjects, want) {
					t.Errorf("%s: %s is bound to %v", dir, key, object.Subjects)
				}
			}
		}
		o.nodeName = strings.ReplaceAll(o.nodeName, "$(NODE_NAME)", "node-1")
		cell.Must(o.complete(flags))
		for _, name := range operations.Names() {
			if len(grants) > 1 && !slices.Contains(o.roles, name) {
				t.Errorf("no component turns the role %s on", name)
			}
		}
		for _, file := range append(rig.Rights(o.roles...), grants...) {
			roles, err := testbed.ReadRoles(file)
			cell.Must(err)
			for _, role := range roles {
				needed[role.Namespace+"/"+role.Name] = role.Rules
			}
		}
		if diff := cmp.Diff(needed, granted); diff != "" {
			t.Errorf("%s (-needed +granted):\n%s", dir, diff)
		}
	}
}

func TestTheAPIServerAcceptsTheManifests(t *testing.T) {
	t.Parallel()
	cell := testbed.NewCell(t, testbed.CellOptions{Nodes: -1})
	// A dry run makes no namespace. With the real ones, a pod that breaks its
	// security standard draws a warning.
	_, err := cell.Kubectl("apply", "--server-side", "--filename", manifests+"/base/namespaces.yaml")
	cell.Must(err)
	for _, name := range []string{"harvester-system", "longhorn-system", "medik8s-leases"} {
		_, err := cell.Kube.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			cell.Must(err)
		}
	}
	// Other tests install policies.
	output, err := cell.Kubectl("apply", "--server-side", "--force-conflicts", "--dry-run=server", "--warnings-as-errors", "--kustomize", everything(t, cell))
	cell.Must(err)
	if !strings.Contains(output, "deployment.apps/belay-controller") || !strings.Contains(output, "daemonset.apps/belay-heartbeat") {
		t.Errorf("kubectl applied only:\n%s", output)
	}
	for _, p := range policy.All {
		if applied := strings.Contains(output, "validatingadmissionpolicybinding.admissionregistration.k8s.io/"+p.Name+" "); applied != cell.ServesPolicies() {
			t.Errorf("%s was applied: %t", p.Name, applied)
		}
	}
	// An overlay of an earlier release has only the base, and must apply where there are no policies.
	for _, object := range render(cell, manifests+"/base") {
		if strings.HasPrefix(object.Kind, "ValidatingAdmissionPolicy") {
			t.Errorf("the base has %s", object.Name)
		}
	}
}
