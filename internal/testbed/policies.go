package testbed

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/internal/policy"
	"github.com/belay-k8s/belay/internal/testbed/checkout"
	"github.com/belay-k8s/belay/internal/testbed/standin"
)

// ServesPolicies reports whether the control plane has admission policies, as from 1.30.
func (c *Cell) ServesPolicies() bool {
	c.t.Helper()
	served, err := c.Kube.Discovery().ServerResourcesForGroupVersion(registrationv1.SchemeGroupVersion.String())
	c.Must(err)
	return slices.ContainsFunc(served.APIResources, func(r metav1.APIResource) bool { return r.Name == "validatingadmissionpolicies" })
}

// Enforce installs policies, and waits until they are in force.
func (c *Cell) Enforce(policies ...policy.Policy) {
	c.t.Helper()
	c.Install(policies...)
	c.AwaitPolicies(policy.InForce, policies...)
}

// Install applies files of examples/manifests/policies. The policies are the cluster's,
// and stay; each binding is for this cell alone.
func (c *Cell) Install(policies ...policy.Policy) {
	c.t.Helper()
	for _, p := range policies {
		for _, object := range c.readPolicy(p) {
			if object.GetKind() == "ValidatingAdmissionPolicyBinding" {
				object.SetName(c.Unique(p.Name))
				c.Must(unstructured.SetNestedMap(object.Object, c.confinement(p), "spec", "matchResources"))
			}
			resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
			_, err := c.Dynamic.Resource(resource).Namespace(object.GetNamespace()).Apply(c.Context(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "testbed", Force: true})
			c.Must(err)
		}
	}
}

// confinement selects the cell's namespaces, or its nodes and its probes.
func (c *Cell) confinement(p policy.Policy) map[string]any {
	if p.Name != policy.TaintGuard.Name {
		return map[string]any{"namespaceSelector": map[string]any{"matchLabels": map[string]any{standin.CellLabel: c.Name}}}
	}
	names := []any{p.Name + "-probe"}
	for _, node := range c.Nodes {
		names = append(names, node)
	}
	all := []any{"*"}
	return map[string]any{
		"namespaceSelector": map[string]any{"matchLabels": map[string]any{standin.CellLabel: c.Name}},
		"resourceRules":     []any{map[string]any{"apiGroups": all, "apiVersions": all, "resources": all, "operations": all, "resourceNames": names}},
	}
}

func (c *Cell) readPolicy(p policy.Policy) (objects []*unstructured.Unstructured) {
	c.t.Helper()
	folder := "examples/manifests/policies"
	if p.OnRequest {
		folder += "/on-request"
	}
	file, err := checkout.Path(path.Join(folder, strings.TrimPrefix(p.Name, "belay-")+".yaml"))
	c.Must(err)
	text, err := os.ReadFile(file)
	c.Must(err)
	text = bytes.ReplaceAll(text, []byte("namespace: harvester-system"), []byte("namespace: "+c.TokenNamespace))
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); ; {
		object := &unstructured.Unstructured{}
		err := decoder.Decode(object)
		if errors.Is(err, io.EOF) {
			return objects
		}
		c.Must(err)
		objects = append(objects, object)
	}
}

// Unbind deletes the cell's binding of a policy, and waits until that has taken effect.
func (c *Cell) Unbind(p policy.Policy) {
	c.t.Helper()
	c.Must(c.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Delete(c.Context(), c.Unique(p.Name), metav1.DeleteOptions{}))
	c.AwaitPolicies(policy.Off, p)
}

// OnlyWarn is Unbind for a binding that stays, and no longer denies.
func (c *Cell) OnlyWarn(p policy.Policy) {
	c.t.Helper()
	_, err := c.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Patch(c.Context(), c.Unique(p.Name),
		types.MergePatchType, []byte(`{"spec":{"validationActions":["Warn"]}}`), metav1.PatchOptions{})
	c.Must(err)
	c.AwaitPolicies(policy.Off, p)
}

// AwaitPolicies waits until probes in the cell find the policies in that state.
func (c *Cell) AwaitPolicies(want policy.State, policies ...policy.Policy) {
	c.t.Helper()
	c.Eventually("policies that are "+string(want), func() error {
		for _, got := range policy.Probe(c.Context(), belay.Host{Client: c.Dynamic}, c.TokenNamespace) {
			if got.State != want && slices.ContainsFunc(policies, func(p policy.Policy) bool { return p.Name == got.Name }) {
				return errors.New(got.Name + " is " + string(got.State) + " " + got.Detail)
			}
		}
		return nil
	})
}
