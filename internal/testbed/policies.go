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
// and stay; each binding is for this cell alone. The bar's is not, since belay holds it by
// its name: it selects the namespaces of the cells that have installed it.
func (c *Cell) Install(policies ...policy.Policy) {
	c.t.Helper()
	for _, p := range policies {
		if p.Name == policy.Bar.Name {
			c.selectForBar(`""`)
		}
		for _, object := range c.readPolicy(p) {
			if object.GetKind() == "ValidatingAdmissionPolicyBinding" {
				object.SetName(c.bindingOf(p))
				c.Must(unstructured.SetNestedMap(object.Object, c.confinement(p), "spec", "matchResources"))
			}
			resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
			_, err := c.Dynamic.Resource(resource).Namespace(object.GetNamespace()).Apply(c.Context(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "testbed", Force: true})
			c.Must(err)
		}
	}
}

const labelBar = "testbed.belay.test/bar"

func (c *Cell) selectForBar(value string) {
	c.t.Helper()
	for _, name := range []string{c.Namespace, c.TokenNamespace} {
		_, err := c.Kube.CoreV1().Namespaces().Patch(c.Context(), name, types.MergePatchType, []byte(`{"metadata":{"labels":{"`+labelBar+`":`+value+`}}}`), metav1.PatchOptions{})
		c.Must(err)
	}
}

func (c *Cell) bindingOf(p policy.Policy) string {
	if p.Name == policy.Bar.Name {
		return p.Name
	}
	return c.Unique(p.Name)
}

// confinement selects the cell's namespaces, or its nodes and its probes.
func (c *Cell) confinement(p policy.Policy) map[string]any {
	if p.Name == policy.Bar.Name {
		return map[string]any{"namespaceSelector": map[string]any{"matchLabels": map[string]any{labelBar: ""}}}
	}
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

// Unbind deletes the cell's binding of a policy, or has the bar's leave the cell out, and
// waits until that has taken effect.
func (c *Cell) Unbind(p policy.Policy) {
	c.t.Helper()
	if p.Name == policy.Bar.Name {
		c.selectForBar("null")
	} else {
		c.Must(c.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Delete(c.Context(), c.bindingOf(p), metav1.DeleteOptions{}))
	}
	c.AwaitPolicies(policy.Off, p)
}

// OnlyWarn is Unbind for a binding that stays, and no longer denies. For the bar that
// affects every cell until the test ends, so it must not be parallel.
func (c *Cell) OnlyWarn(p policy.Policy) {
	c.t.Helper()
	act := func(action string) {
		_, err := c.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicyBindings().Patch(c.Context(), c.bindingOf(p),
			types.MergePatchType, []byte(`{"spec":{"validationActions":["`+action+`"]}}`), metav1.PatchOptions{})
		c.Must(err)
	}
	if act("Warn"); p.Name == policy.Bar.Name {
		c.t.Cleanup(func() { act("Deny") })
	}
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
