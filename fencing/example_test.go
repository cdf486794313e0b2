package fencing_test

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	dynamicfake "k8s.io/client-go/dynamic/fake"

	"github.com/belay-k8s/belay"
	"github.com/belay-k8s/belay/fencing"
)

// An operator's word counts until the node gives a sign of life.
func ExampleStore_Attest() {
	ctx := context.Background()
	node := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "v1", "kind": "Node",
		"metadata": map[string]any{"name": "node-1", "uid": "7f3a"},
	}}
	client := dynamicfake.NewSimpleDynamicClient(runtime.NewScheme(), node)

	store, err := fencing.NewStore(belay.Host{Client: client}, fencing.StoreOptions{})
	if err != nil {
		panic(err)
	}
	if _, err := store.Attest(ctx, "node-1", fencing.Attestation{Reason: "both power cords pulled"}); err != nil {
		panic(err)
	}
	fmt.Println(store.Evidence(ctx, "node-1"))

	// The machine is plugged in again, and its kubelet reports a new boot.
	node.Object["status"] = map[string]any{"nodeInfo": map[string]any{"bootID": "c0de"}}
	if _, err := client.Resource(corev1.SchemeGroupVersion.WithResource("nodes")).Update(ctx, node, metav1.UpdateOptions{}); err != nil {
		panic(err)
	}
	fmt.Println(store.Evidence(ctx, "node-1"))
	// Output:
	// node node-1 is Off (Attested, by attestation) <nil>
	// <nil> <nil>
}

func ExampleTarget_CheckUUID() {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}}
	node.Status.NodeInfo.SystemUUID = "4c4c4544-0042-3510-8054-b4c04f4d3232"

	fmt.Println(fencing.Target{Node: node}.CheckUUID("4C4C4544-0042-3510-8054-B4C04F4D3232"))
	fmt.Println(fencing.Target{Node: node}.CheckUUID("4C4C4544-0042-3510-8054-B4C04F4D3233"))
	// Output:
	// <nil>
	// the power source answers for another machine: its UUID is "4C4C4544-0042-3510-8054-B4C04F4D3233", and that of node node-1 is "4c4c4544-0042-3510-8054-b4c04f4d3232"
}
