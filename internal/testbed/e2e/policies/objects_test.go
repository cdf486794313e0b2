package policies_test

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/belay-k8s/belay/internal/testbed"
	"github.com/belay-k8s/belay/internal/testbed/standin/kubevirt"
)

// No KubeVirt runs here: the tests write its objects.

var dryRun = []string{metav1.DryRunAll}

func must[T any](value T, err error) func(*testbed.Cell) T {
	return func(cell *testbed.Cell) T {
		cell.Must(err)
		return value
	}
}

func kubevirtObject(kind, name, fields string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	if err := object.UnmarshalJSON(fmt.Appendf(nil, `{"apiVersion":"kubevirt.io/v1","kind":%q,"metadata":{"name":%q},%s}`, kind, name, fields)); err != nil {
		panic(err)
	}
	return object
}

func createVMI(cell *testbed.Cell, name, node string) *unstructured.Unstructured {
	vmi := kubevirtObject("VirtualMachineInstance", name, fmt.Sprintf(`"spec":{"domain":{"devices":{}}},"status":{"phase":"Running","nodeName":%q}`, node))
	return must(cell.Dynamic.Resource(kubevirt.VMIs).Namespace(cell.Namespace).Create(cell.Context(), vmi, metav1.CreateOptions{}))(cell)
}

func newMigration(name, vmi string) *unstructured.Unstructured {
	return kubevirtObject("VirtualMachineInstanceMigration", name, fmt.Sprintf(`"spec":{"vmiName":%q}`, vmi))
}

func newLauncher(name, node string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"kubevirt.io": "virt-launcher"}},
		Spec:       corev1.PodSpec{NodeName: node, Containers: []corev1.Container{{Name: "compute", Image: "launcher"}}},
	}
}

func patch(cell *testbed.Cell, resource schema.GroupVersionResource, name, text string, dryRun ...string) error {
	_, err := cell.Dynamic.Resource(resource).Namespace(cell.Namespace).Patch(cell.Context(), name, types.MergePatchType, []byte(text), metav1.PatchOptions{DryRun: dryRun})
	return err
}
