package main

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"

	"github.com/belay-k8s/belay/examples/internal/fencingconfig"
	"github.com/belay-k8s/belay/examples/manifests"
	"github.com/belay-k8s/belay/internal/evidence"
	"github.com/belay-k8s/belay/internal/kube"
	"github.com/belay-k8s/belay/internal/leases"
	"github.com/belay-k8s/belay/internal/longhorn"
)

const controllerName = "belay-controller"

var deployments = kube.Resource[appsv1.Deployment]{GVR: appsv1.SchemeGroupVersion.WithResource("deployments"), Kind: "Deployment"}

// checkController also learns the controller's roles, namespaces and fencers, which the later checks go by.
func (c *checker) checkController(ctx context.Context) {
	deployment, err := deployments.Get(ctx, c.client, c.controllerNamespace, controllerName)
	if !c.could(controllerName, err) {
		return
	}
	if deployment == nil {
		c.note(controllerName, warned, "namespace "+c.controllerNamespace+" has no such Deployment, so its rights are not checked",
			"Install the chart, or give --controller-namespace. If other controllers embed belay, none is needed.")
		return
	}
	pod := deployment.Spec.Template.Spec
	flags := pflag.NewFlagSet(controllerName, pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.StringSliceVar(&c.roles, "roles", []string{"migration"}, "")
	tokens, evidence := flags.String("token-namespace", leases.DefaultNamespace, ""), flags.String("evidence-namespace", evidence.DefaultNamespace, "")
	storage, file := flags.String("longhorn-namespace", longhorn.DefaultNamespace, ""), flags.String("fencing-config", "", "")
	deletesVMs := flags.Bool("delete-restored-vm", false, "")
	if !c.could(controllerName, flags.Parse(pod.Containers[0].Args)) {
		return
	}
	for i, role := range c.roles {
		c.roles[i] = strings.ToLower(strings.TrimSpace(role)) // As the controller reads it.
	}
	detail := fmt.Sprintf("%d replicas of %s are available, with the roles %s", deployment.Status.AvailableReplicas, pod.Containers[0].Image, strings.Join(c.roles, ", "))
	if deployment.Status.AvailableReplicas == 0 {
		c.note(controllerName, failed, detail, fmt.Sprintf("Run `kubectl -n %s describe pods -l app.kubernetes.io/name=%s`.", c.controllerNamespace, controllerName))
	} else {
		c.note(controllerName, passed, detail, "")
	}
	if *tokens != c.tokenNamespace || *evidence != c.evidenceNamespace || *storage != c.longhornNamespace {
		c.note("this plugin's namespaces", warned, "they are not the controller's, which are checked here",
			fmt.Sprintf("Give it --token-namespace %s --evidence-namespace %s --longhorn-namespace %s.", *tokens, *evidence, *storage))
		c.tokenNamespace, c.evidenceNamespace, c.longhornNamespace = *tokens, *evidence, *storage
		c.could("this plugin's namespaces", c.connect())
	}
	c.readFencingFile(ctx, pod, *file)

	files := manifests.Rights(c.roles...)
	for file, needed := range map[string]bool{
		"backup-delete-vm": *deletesVMs,
		"failover-delete":  c.fencing.DeleteGoneNodes || c.fencing.DeleteAttachments,
		"fencer-longhorn":  c.fencing.Storage.Longhorn,
		"fencer-network":   len(c.fencing.Storage.NetworkFenceClasses) > 0,
		"fencer-power":     len(c.fencing.Nodes()) > 0,
		"fencer-medik8s":   slices.ContainsFunc(c.fencing.Fencers, func(s fencingconfig.Stage) bool { return s.Medik8s != nil }),
		"fencer-seeder":    slices.ContainsFunc(c.fencing.Fencers, func(s fencingconfig.Stage) bool { return s.Seeder != nil }),
	} {
		if needed {
			files = append(files, file)
		}
	}
	slices.Sort(files)
	c.checkRights(ctx, cmp.Or(pod.ServiceAccountName, "default"), slices.Compact(files))
}

// readFencingFile finds the file in the ConfigMap that is mounted there, unless one was given.
func (c *checker) readFencingFile(ctx context.Context, pod corev1.PodSpec, file string) {
	const name = "fencing file"
	for _, mount := range pod.Containers[0].VolumeMounts {
		at := slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name && v.ConfigMap != nil })
		if c.fencingFile != "" || at < 0 || mount.MountPath != path.Dir(file) {
			continue
		}
		stored, err := kube.ConfigMaps.Get(ctx, c.client, c.controllerNamespace, pod.Volumes[at].ConfigMap.Name)
		if !c.could(name, err) {
			return
		}
		if c.fencing, err = fencingconfig.Parse([]byte(cmp.Or(stored, &corev1.ConfigMap{}).Data[path.Base(file)])); err != nil {
			c.note(name, failed, err.Error(), "Correct the ConfigMap "+pod.Volumes[at].ConfigMap.Name+", or the chart's value fencing.")
		} else {
			c.note(name, passed, fmt.Sprintf("%d fencers, powerOff %t", len(c.fencing.Fencers), c.fencing.PowerOff), "")
		}
	}
}

// needs returns each request that a role file allows, in the controller's namespaces.
func (c *checker) needs(file string) (requests []authorizationv1.ResourceAttributes, err error) {
	roles, err := manifests.Roles(file)
	moved := map[string]string{
		leases.DefaultNamespace: c.tokenNamespace, evidence.DefaultNamespace: c.evidenceNamespace,
		longhorn.DefaultNamespace: c.longhornNamespace, "medik8s-leases": c.lockNamespace(),
	}
	for _, stage := range c.fencing.Fencers {
		if file == "fencer-seeder" && stage.Seeder != nil {
			moved[leases.DefaultNamespace] = stage.Seeder.Namespace
		}
	}
	for _, role := range roles {
		for _, rule := range role.Rules {
			for _, group := range rule.APIGroups {
				for _, resource := range rule.Resources {
					for _, verb := range rule.Verbs {
						request := authorizationv1.ResourceAttributes{
							Namespace: cmp.Or(moved[role.Namespace], role.Namespace), Group: group, Verb: verb, Name: cmp.Or(rule.ResourceNames...),
						}
						request.Resource, request.Subresource, _ = strings.Cut(resource, "/")
						// These verbs only narrow a role, in the eyes of a policy.
						if !strings.HasPrefix(verb, "only-") {
							requests = append(requests, request)
						}
					}
				}
			}
		}
	}
	return requests, err
}

func (c *checker) checkRights(ctx context.Context, account string, files []string) {
	client, err := authorizationclient.NewForConfig(c.config)
	if !c.could("rights", err) {
		return
	}
	user := "system:serviceaccount:" + c.controllerNamespace + ":" + account
	groups := []string{"system:serviceaccounts", "system:serviceaccounts:" + c.controllerNamespace, "system:authenticated"}
	whole := true
	for _, file := range files {
		requests, err := c.needs(file)
		if !c.could("rights", err) {
			return
		}
		lacking, err := kube.Each(requests, func(r authorizationv1.ResourceAttributes) (string, error) {
			review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{User: user, Groups: groups, ResourceAttributes: &r}}
			review, err := client.SubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
			if err != nil || review.Status.Allowed {
				return "", err
			}
			return strings.TrimSuffix(r.Verb+" "+strings.TrimSuffix(path.Join(r.Resource, r.Subresource)+"."+r.Group, ".")+" in "+r.Namespace, " in "), nil
		})
		if !c.could("rights", err) {
			return
		}
		if lacking = slices.DeleteFunc(lacking, func(request string) bool { return request == "" }); len(lacking) > 0 {
			whole = false
			c.note("rights", failed, "the controller may not "+strings.Join(lacking, ", "), "Bind this release's role belay-"+file+" to "+user+".")
		}
	}
	if whole {
		c.note("rights", passed, "the controller has those of "+strings.Join(files, ", "), "")
	}
}
