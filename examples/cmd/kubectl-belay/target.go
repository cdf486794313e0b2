package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/belay-k8s/belay"
)

// kind is something that can be named on the command line.
type kind struct {
	name, short  string
	groupVersion schema.GroupVersion
	clusterWide  bool
}

var (
	core      = schema.GroupVersion{Version: "v1"}
	kubeVirt  = schema.GroupVersion{Group: "kubevirt.io", Version: "v1"}
	harvester = schema.GroupVersion{Group: "harvesterhci.io", Version: "v1beta1"}

	kindVM        = kind{name: "VirtualMachine", short: "vm", groupVersion: kubeVirt}
	kindVMI       = kind{name: "VirtualMachineInstance", short: "vmi", groupVersion: kubeVirt}
	kindMigration = kind{name: "VirtualMachineInstanceMigration", short: "vmim", groupVersion: kubeVirt}
	kindBackup    = kind{name: "VirtualMachineBackup", short: "vmbackup", groupVersion: harvester}
	kindRestore   = kind{name: "VirtualMachineRestore", short: "vmrestore", groupVersion: harvester}
	kindClaim     = kind{name: "PersistentVolumeClaim", short: "pvc", groupVersion: core}
	kindNode      = kind{name: "Node", short: "node", groupVersion: core, clusterWide: true}
	// A drain is no object. It goes by its node's name.
	kindDrain = kind{name: "Drain", short: "drain", clusterWide: true}

	allKinds = []kind{kindVM, kindVMI, kindMigration, kindBackup, kindRestore, kindClaim, kindNode, kindDrain}
)

func (k kind) resource() schema.GroupVersionResource {
	return k.groupVersion.WithResource(strings.ToLower(k.name) + "s")
}

// answersTo accepts what kubectl does: the kind, its plural or its short name, in
// any case, with or without its version and group.
func (k kind) answersTo(word string) bool {
	if word == k.name {
		return true
	}
	word, group, _ := strings.Cut(strings.ToLower(word), ".")
	gv := k.groupVersion
	if group != "" && group != gv.Group && group != gv.Version+"."+gv.Group {
		return false
	}
	singular := strings.TrimSuffix(word, "s")
	return singular == k.short || singular == strings.ToLower(k.name) || k == kindNode && word == "no"
}

// target is an object that was named on the command line.
type target struct {
	kind kind
	types.NamespacedName
}

func (t target) ref() belay.Ref {
	return belay.Ref{Kind: t.kind.name, Namespace: t.Namespace, Name: t.Name}
}

func (t target) as(k kind) target { return target{k, t.NamespacedName} }

// parseTarget reads "KIND/NAME" or "KIND NAME".
func parseTarget(args []string, namespace string, allowed ...kind) (target, error) {
	var shorts []string
	for _, k := range allowed {
		shorts = append(shorts, k.short)
	}
	choices := strings.Join(shorts, ", ")
	if len(args) > 1 && strings.Contains(args[0], "/") {
		return target{}, fail(exitUsage, "name one object at a time")
	}
	word, name, _ := strings.Cut(strings.Join(args, "/"), "/")
	i := slices.IndexFunc(allowed, func(k kind) bool { return k.answersTo(word) })
	switch {
	case name == "":
		return target{}, fail(exitUsage, "expected KIND/NAME, where KIND is one of %s", choices)
	case i < 0:
		return target{}, fail(exitUsage, "this command takes no %q: choose from %s", word, choices)
	case strings.Contains(name, "/"):
		return target{}, fail(exitUsage, "%q is not a name: give the namespace with --namespace", name)
	case len(validation.IsDNS1123Subdomain(name)) > 0:
		return target{}, fail(exitUsage, "%q is not a name: names hold lower-case letters, digits, '-' and '.'", name)
	case allowed[i].clusterWide:
		namespace = ""
	}
	return target{allowed[i], types.NamespacedName{Namespace: namespace, Name: name}}, nil
}

// parseAnyTarget also takes a kind that the plugin does not know, as it was typed.
func parseAnyTarget(args []string, namespace string) (target, error) {
	word, _, _ := strings.Cut(strings.Join(args, "/"), "/")
	if word == "" || slices.ContainsFunc(allKinds, func(k kind) bool { return k.answersTo(word) }) || !strings.Contains(strings.Join(args, "/"), "/") {
		return parseTarget(args, namespace, allKinds...)
	}
	return parseTarget(args, namespace, kind{name: word, short: word})
}

func (k kind) unknown() bool { return !slices.Contains(allKinds, k) }

func targetOf(ref belay.Ref) target {
	t := target{kind{name: ref.Kind, short: strings.ToLower(ref.Kind)}, types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name}}
	if i := slices.IndexFunc(allKinds, func(k kind) bool { return k.name == ref.Kind }); i >= 0 {
		t.kind = allKinds[i]
	}
	return t
}

// shortRef spells an object as the command line takes it.
func shortRef(ref belay.Ref) string { return targetOf(ref).kind.short + "/" + ref.Name }

// get reads the target. If there is none, the error's code is exitNotFound.
func (s *session) get(ctx context.Context, t target) (*unstructured.Unstructured, error) {
	obj, err := s.host.Client.Resource(t.kind.resource()).Namespace(t.Namespace).Get(ctx, t.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, fail(exitNotFound, "there is no %s", t.ref())
	}
	if err != nil {
		return nil, fmt.Errorf("get %s: %w", t.ref(), err)
	}
	return obj, nil
}

// vmiOf returns the VMI that a migration moves.
func vmiOf(migration *unstructured.Unstructured) target {
	name, _, _ := unstructured.NestedString(migration.Object, "spec", "vmiName")
	return target{kindVMI, types.NamespacedName{Namespace: migration.GetNamespace(), Name: name}}
}
