// Package manifests_test keeps the manual true to the roles.
package manifests_test

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/belay-k8s/belay/internal/testbed"
)

var update = flag.Bool("update", false, "rewrite the markers in docs/rbac.md")

const (
	page    = "../../docs/rbac.md"
	divider = "<!-- The rest is generated: go test -C examples ./manifests -update -->\n"
)

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestTheManualHasEveryRole(t *testing.T) {
	prose, written, _ := strings.Cut(read(t, page), divider)
	kustomization := read(t, "rbac/kustomization.yaml")
	files, _ := filepath.Glob("rbac/*.yaml")
	var markers strings.Builder
	for _, file := range files {
		name := strings.TrimSuffix(filepath.Base(file), ".yaml")
		if name == "kustomization" {
			continue
		}
		if !strings.Contains(kustomization, "- "+name+".yaml\n") {
			t.Errorf("rbac/kustomization.yaml lacks %s", file)
		}
		if !strings.Contains(prose, "[`"+name+"`](#"+name+")") {
			t.Errorf("the table in %s lacks %s", page, name)
		}
		roles, err := testbed.ReadRoles(name)
		if err != nil {
			t.Fatal(err)
		}
		fmt.Fprintf(&markers, "\n### %s\n\n```text\n", name)
		for _, role := range roles {
			for _, rule := range role.Rules {
				fmt.Fprintln(&markers, marker(role.Namespace, rule))
			}
		}
		markers.WriteString("```\n")
	}
	switch {
	case written == markers.String():
	case !*update:
		t.Errorf("a role has changed; run: go test -C examples ./manifests -update")
	default:
		if err := os.WriteFile(page, []byte(prose+divider+markers.String()), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

func marker(namespace string, rule rbacv1.PolicyRule) string {
	join := func(values []string) string { return strings.Join(values, ";") }
	text := fmt.Sprintf("// +kubebuilder:rbac:groups=%s,resources=%s,verbs=%s", cmp.Or(join(rule.APIGroups), `""`), join(rule.Resources), join(rule.Verbs))
	if len(rule.ResourceNames) > 0 {
		text += ",resourceNames=" + join(rule.ResourceNames)
	}
	if namespace != "" {
		text += ",namespace=" + namespace
	}
	return text
}
