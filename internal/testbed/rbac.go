package testbed

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/utils/ptr"

	"github.com/belay-k8s/belay/internal/testbed/checkout"
)

// Admin is a role that allows everything, for tests of what has no role file.
const Admin = "cluster-admin"

// Released goes before a role's name, and means that role as commit 5207119 had it.
const Released = "released/"

// ReadRoles returns the Roles and ClusterRoles in a role's manifest.
func ReadRoles(name string) ([]rbacv1.Role, error) {
	if name == Admin {
		all := []string{"*"}
		return []rbacv1.Role{{Rules: []rbacv1.PolicyRule{{APIGroups: all, Resources: all, Verbs: all}}}}, nil
	}
	folder := "examples/manifests/rbac/"
	if strings.HasPrefix(name, Released) {
		folder = "internal/testbed/testdata/"
	}
	path, err := checkout.Path(folder + name + ".yaml")
	if err != nil {
		return nil, err
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var roles []rbacv1.Role
	for decoder := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); ; {
		var role rbacv1.Role
		switch err := decoder.Decode(&role); {
		case errors.Is(err, io.EOF):
			return roles, nil
		case err != nil:
			return nil, fmt.Errorf("%s: %w", path, err)
		case role.Kind == "Role" && role.Namespace == "":
			return nil, fmt.Errorf("%s: Role %s names no namespace", path, role.Name)
		case role.Kind == "Role" || role.Kind == "ClusterRole":
			roles = append(roles, role)
		}
	}
}

// newAccount creates a service account with roles, and returns its token.
func (c *Cell) newAccount(name string, roles []string) string {
	c.t.Helper()
	accounts := c.Kube.CoreV1().ServiceAccounts(c.TokenNamespace)
	_, err := accounts.Create(c.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	c.Must(err)
	c.grant(name, roles)
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: ptr.To[int64](24 * 3600)}}
	request, err = accounts.CreateToken(c.Context(), name, request, metav1.CreateOptions{})
	c.Must(err)
	return request.Status.Token
}

// grant binds an account to roles, and waits until that is in force. The rules
// of one namespace are merged into one role, which saves requests.
func (c *Cell) grant(account string, names []string) {
	c.t.Helper()
	inCell := map[string]string{"harvester-system": c.TokenNamespace, "longhorn-system": c.LonghornNamespace, "belay-fencing": c.EvidenceNamespace}
	rules := map[string][]rbacv1.PolicyRule{}
	for _, name := range names {
		roles, err := ReadRoles(name)
		c.Must(err)
		for _, role := range roles {
			namespace := cmp.Or(inCell[role.Namespace], role.Namespace)
			rules[namespace] = append(rules[namespace], role.Rules...)
		}
	}
	var probes []authorizationv1.ResourceAttributes
	for namespace := range rules {
		// A right that nothing else grants, or needs, shows that the role is loaded.
		name := c.Unique(fmt.Sprint("role-", c.Bed.serial.Add(1)))
		marker := rbacv1.PolicyRule{APIGroups: []string{"testbed.belay.test"}, Resources: []string{name}, Verbs: []string{"get"}}
		c.Must(c.bind(account, metav1.ObjectMeta{Name: name, Namespace: namespace}, append(rules[namespace], marker)))
		probes = append(probes, authorizationv1.ResourceAttributes{Namespace: namespace, Group: marker.APIGroups[0], Resource: name, Verb: "get"})
	}
	for _, probe := range probes {
		c.Until("the roles "+strings.Join(names, ", ")+" to be in force", func() bool {
			review, err := c.Kube.AuthorizationV1().SubjectAccessReviews().Create(c.Context(), &authorizationv1.SubjectAccessReview{
				Spec: authorizationv1.SubjectAccessReviewSpec{User: "system:serviceaccount:" + c.TokenNamespace + ":" + account, ResourceAttributes: &probe},
			}, metav1.CreateOptions{})
			return err == nil && review.Status.Allowed
		})
	}
}

func (c *Cell) bind(account string, meta metav1.ObjectMeta, rules []rbacv1.PolicyRule) error {
	api, ctx, opts := c.Kube.RbacV1(), c.Context(), metav1.CreateOptions{}
	subjects := []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: c.TokenNamespace, Name: account}}
	var roleErr, bindingErr error
	if meta.Namespace == "" {
		_, roleErr = api.ClusterRoles().Create(ctx, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: rules}, opts)
		binding := &rbacv1.ClusterRoleBinding{ObjectMeta: meta, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: meta.Name}}
		_, bindingErr = api.ClusterRoleBindings().Create(ctx, binding, opts)
	} else {
		// A namespace such as medik8s-leases is shared by all cells.
		if !slices.Contains(c.Namespaces(), meta.Namespace) {
			namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: meta.Namespace}}
			if _, err := c.Kube.CoreV1().Namespaces().Create(ctx, namespace, opts); err != nil && !apierrors.IsAlreadyExists(err) {
				return err
			}
		}
		_, roleErr = api.Roles(meta.Namespace).Create(ctx, &rbacv1.Role{ObjectMeta: meta, Rules: rules}, opts)
		binding := &rbacv1.RoleBinding{ObjectMeta: meta, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: meta.Name}}
		_, bindingErr = api.RoleBindings(meta.Namespace).Create(ctx, binding, opts)
	}
	return errors.Join(roleErr, bindingErr)
}
